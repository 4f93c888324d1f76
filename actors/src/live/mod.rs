//! What the actors on all threads learn as the pipeline runs, and share: the rules in force with each call's health,
//! and how much is held in memory and in the store.

pub mod breaker;
pub mod gauges;
pub mod ruleset;
