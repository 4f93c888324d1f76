//! Kafka as a source, a control feed and a sink, on librdkafka.
//!
//! Owning partitions and reading them are kept apart. A `member` holds the place in the consumer group and never
//! fetches; a `reader` fetches from explicit offsets and belongs to no group. So backpressure is only a reader that
//! waits, for as long as it must, and no rebalance depends on how fast records are processed.

mod acceptance;
mod connection;
mod context;
mod epochs;
mod feed;
mod fetch_size;
mod ffi;
mod login;
mod member;
mod producer;
mod reader;
mod shuffle;
mod sink;
mod source;
#[cfg(test)]
mod tests;
mod topic;
mod transactions;

pub use connection::{Connection, validate_topic};
pub use feed::KafkaFeed;
pub use sink::KafkaSink;
pub use source::{KafkaSource, Scale, SourceOptions};
pub use topic::probe;
