//! The job's API. Both rigs serve it, each over a transport of its own.

use serde_json::Value;

use super::log::{FAILING, REFUSED};
use super::view::Stamp;
use super::{Call, key_number};
use crate::guarantees::history::{Fate, History, Request, Symptom};

pub struct Incoming<'a> {
    pub process: u64,
    pub path: &'a str,
    /// One item, or a list of them for a batch.
    pub body: &'a Value,
    pub idempotency_key: Option<String>,
    /// What goes wrong with this request alone.
    pub mishap: Option<Symptom>,
}

/// What call `b` answers. Two inputs share each result, so `c` is sometimes spared.
pub fn result_of_b(input: i32) -> i32 {
    input / 2
}

/// Answers a request as the faults of the moment allow, and notes each of its items in the history.
pub fn serve(history: &mut History, incoming: Incoming) -> Result<Value, Symptom> {
    let Incoming { process, path, body, idempotency_key, mishap } = incoming;
    let call = match path {
        "/a" => Call::A,
        "/b" => Call::B,
        _ => Call::C,
    };
    let at = history.now();
    let request = |item: &Value| Request {
        at,
        process,
        call,
        key: item["key"].as_str().map(key_number),
        input: item["input"].as_i64().unwrap() as i32,
        n: item["n"].as_u64().map(|n| n as usize),
        definition: item["definition"].as_u64().unwrap_or(0) as u32,
        idempotency_key: idempotency_key.clone(),
        fate: Fate::Answered,
    };
    let items: Vec<_> = body.as_array().map_or(std::slice::from_ref(body), Vec::as_slice).iter().map(request).collect();

    let has = |input| history.mended.is_none() && items.iter().any(|item| item.input == input);
    let outage = items.iter().find_map(|item| history.symptom(call, item.key, at));
    let (fate, reply) = match mishap.or(outage) {
        Some(symptom) => (Fate::Failed, Err(symptom)),
        None if has(FAILING) => (Fate::Failed, Err(Symptom::Status(500))),
        // A batch that is refused does not tell which item is to blame.
        None if has(REFUSED) => {
            (if items.len() == 1 { Fate::Refused } else { Fate::Failed }, Err(Symptom::Status(400)))
        }
        None if body.is_array() => (Fate::Answered, Ok(items.iter().map(answer).collect())),
        None => (Fate::Answered, Ok(answer(&items[0]))),
    };
    history.requests.extend(items.into_iter().map(|item| Request { fate, ..item }));
    reply
}

fn answer(request: &Request) -> Value {
    match request.call {
        Call::A => Stamp { n: request.n.unwrap(), definition: request.definition, answered: request.at }.text().into(),
        Call::B => result_of_b(request.input).into(),
        Call::C => request.input.into(),
    }
}
