//! The built binary, and the connectors, against real servers.

#[cfg(feature = "google")]
mod cloud;
mod cost_limits;
mod envelopes;
mod exchange;
#[cfg(feature = "registry")]
mod formats;
mod guarantees;
mod kafka;
mod kafka_broker;
mod kafka_epochs;
mod kafka_login;
mod scaling;
mod server;
mod stderr;
mod stdout;
mod store;
mod support;
