//! The guarantees, checked by one model and one set of checkers on two rigs.
//!
//! A rig runs the [`job`] under faults and writes down a [`history`] of what can be seen from outside. The checkers in
//! [`check`] then compare that history with the [`model`]. None of the four shares code with the engine.

mod chaos;
mod check;
mod history;
mod job;
mod model;
mod simulation;
