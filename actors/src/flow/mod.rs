//! Flow control as pure state machines. No actix, I/O, clock or randomness.

pub mod concurrency;
pub mod gate;
pub mod health;
pub mod in_flight;
pub mod position;
pub mod rate;
pub mod repeats;
