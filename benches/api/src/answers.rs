//! The routes of the colors API, and a batch form of each.
//!
//! | route | request | answer |
//! |---|---|---|
//! | `/square`, `/is_prime` | `{"value": 3}` | `9`, `True` |
//! | `/batch/square`, `/batch/is_prime` | `{"input": [{"value": 3}]}` | `{"data": ["9"]}`, `{"data": ["True"]}` |
//! | `/large/square` | `{"value": 3}` | `{"answer": "9", "data": "xxx..."}`, of 1 MB |
//! | `/embedding/square` | `{"value": 3}` | `{"answer": "9", "data": [0.0123, ...]}`, with 1,536 numbers |
//! | `/padded/square` | `{"value": 3}` | the same with one number, and padded to the same length |

use std::sync::LazyLock;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use crate::{JSON, TEXT, embedding};

/// A question about this value is answered 500.
const FAILING_VALUE: u32 = 60_000;
/// A question about this value is never answered.
const HANGING_BODY: &[u8] = br#"{"value":60001}"#;

static LARGE: LazyLock<String> = LazyLock::new(|| format!("\"{}\"", "x".repeat(1_000_000)));
static EMBEDDING: LazyLock<String> = LazyLock::new(embedding::numbers);

#[derive(Deserialize)]
struct Question {
    value: u32,
}

#[derive(Deserialize)]
struct Questions {
    input: Vec<Question>,
}

#[derive(Serialize)]
struct Answers {
    data: Vec<String>,
}

pub fn hangs(body: &[u8]) -> bool {
    body == HANGING_BODY
}

/// Returns the content type and the body.
pub fn answer(path: &str, body: &[u8]) -> Result<(&'static str, String), StatusCode> {
    let (form, route) = path.rsplit_once('/').ok_or(StatusCode::NOT_FOUND)?;
    let solve = match route {
        "square" => square,
        "is_prime" => is_prime,
        _ => return Err(StatusCode::NOT_FOUND),
    };
    if form == "/batch" {
        let Questions { input } = serde_json::from_slice(body).map_err(|_| StatusCode::BAD_REQUEST)?;
        let answers = Answers { data: input.into_iter().map(solve).collect() };
        return Ok((JSON, serde_json::to_string(&answers).expect("strings are valid JSON")));
    }
    let question: Question = serde_json::from_slice(body).map_err(|_| StatusCode::BAD_REQUEST)?;
    if question.value == FAILING_VALUE {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    }
    // The first number differs with the value, so that a changed record has a changed vector.
    let first = f64::from(question.value) / 1e6 + 0.01;
    let data = match form {
        "" => return Ok((TEXT, solve(question))),
        "/large" => LARGE.clone(),
        "/embedding" => format!("[{first:.9},{}]", *EMBEDDING),
        "/padded" => format!(r#"[{first:.9}],"padding":"{}""#, &LARGE[1..EMBEDDING.len()]),
        _ => return Err(StatusCode::NOT_FOUND),
    };
    Ok((JSON, format!(r#"{{"answer":"{}","data":{data}}}"#, solve(question))))
}

fn square(Question { value }: Question) -> String {
    u64::from(value).pow(2).to_string()
}

fn is_prime(Question { value }: Question) -> String {
    let prime = value > 1 && (2..=value.isqrt()).all(|divisor| value % divisor != 0);
    if prime { "True" } else { "False" }.to_owned()
}
