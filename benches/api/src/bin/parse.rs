//! The floor for embeddings: parses the API's reply into a `Value`, as many times as the only argument says.

use std::error::Error;
use std::hint::black_box;

#[path = "../embedding.rs"]
mod embedding;

fn main() -> Result<(), Box<dyn Error>> {
    let times: u32 = std::env::args().nth(1).ok_or("expected a count")?.parse()?;
    let reply = format!(r#"{{"answer":"9","data":[0.010003000,{}]}}"#, embedding::numbers());
    for _ in 0..times {
        black_box(serde_json::from_slice::<serde_json::Value>(black_box(reply.as_bytes()))?);
    }
    Ok(())
}
