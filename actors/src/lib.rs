//! The engine of sluicebox. It knows no Kafka, Redis, Google or web server: those reach it through [`port`].
//!
//! [`pipeline`] starts the five actors: `ingest`, `key`, [`enrich`], `writer` and `control`. What they decide is in
//! [`rules`] and [`flow`], as pure functions.

pub mod blockers;
mod control;
pub mod endpoint;
pub mod enrich;
pub mod flow;
#[cfg(test)]
mod fuzz;
mod ingest;
mod key;
pub mod memory;
mod metrics;
pub mod pipeline;
pub mod port;
pub mod rules;
mod ruleset;
pub mod secret;
pub mod settings;
#[cfg(test)]
mod testing;
pub mod view;
mod writer;
