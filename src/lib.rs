//! The sluicebox server: configuration, connectors, the admin API and the commands.

pub mod admin;
pub mod command;
pub mod config;
pub mod connector;
pub mod rehearsal;
pub mod stderr;
pub mod watch;
