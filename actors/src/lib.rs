//! The engine of sluicebox. It knows no Kafka, Redis, Google or web server: those reach it through [`port`].
//!
//! [`pipeline`] starts the actors: `ingest`, `key`, [`enrich`], `writer`, `control` and `scheduler`. What they decide is
//! in [`state`], [`rules`] and [`flow`], as pure functions. `docs/architecture.md` has the whole picture.

mod control;
pub mod endpoint;
pub mod enrich;
pub mod flow;
#[cfg(test)]
mod fuzz;
mod ingest;
mod key;
mod live;
pub mod pipeline;
pub mod port;
pub mod rules;
mod scheduler;
pub mod secret;
mod services;
pub mod settings;
pub mod state;
mod status;
#[cfg(test)]
mod testing;
mod writer;

pub use port::memory;
pub use status::{blockers, view};
