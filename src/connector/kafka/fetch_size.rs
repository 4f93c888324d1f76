//! How many bytes a reader asks for at once.
//!
//! librdkafka unpacks a whole fetch response before any of its limits apply, and a megabyte of compressed records can
//! be gigabytes in memory. So a reader starts with small fetches, and sizes later ones by how much they have grown.
//! A broker always sends at least one whole batch, however little is asked for.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use sluicebox_actors::port::{Offset, Partition};

pub const SMALLEST_BYTES: u64 = 2 << 10;
const LARGEST_BYTES: u64 = 1 << 20;
/// What one response should come to, unpacked.
const UNPACKED_BYTES: u64 = 3 << 20;
/// What librdkafka allocates for a message besides its content.
const MESSAGE_OVERHEAD_BYTES: u64 = 400;
/// A new size takes a new connection, so it must be worth one.
const WORTHWHILE_FACTOR: u64 = 3;

/// Part of librdkafka's statistics. The counts run from the client's start.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Statistics {
    #[serde(rename = "rx")]
    responses: u64,
    #[serde(rename = "rx_bytes")]
    wire_bytes: u64,
    #[serde(rename = "rxmsgs")]
    messages: u64,
    #[serde(rename = "rxmsg_bytes")]
    message_bytes: u64,
    brokers: BTreeMap<String, Broker>,
    #[serde(default)]
    topics: BTreeMap<String, TopicBounds>,
}

#[derive(Debug, Clone, Deserialize)]
struct TopicBounds {
    partitions: BTreeMap<Partition, Bounds>,
}

/// Where a partition ended at its latest fetch. Negative before the first.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Bounds {
    /// Where the oldest open transaction begins, or else the end.
    #[serde(rename = "ls_offset")]
    pub stable: Offset,
    #[serde(rename = "hi_offset")]
    pub end: Offset,
}

#[derive(Debug, Clone, Deserialize)]
struct Broker {
    state: String,
    #[serde(rename = "toppars")]
    partitions: BTreeMap<String, IgnoredAny>,
}

impl Statistics {
    /// A broker that leads some of the reader's partitions, and is not connected.
    pub fn missing_broker(&self) -> Option<&str> {
        let missing = |broker: &Broker| broker.state != "UP" && !broker.partitions.is_empty();
        self.brokers.iter().find(|(_, broker)| missing(broker)).map(|(name, _)| name.as_str())
    }

    pub fn bounds(&self, topic: &str) -> Option<&BTreeMap<Partition, Bounds>> {
        self.topics.get(topic).map(|topic| &topic.partitions)
    }

    /// The size to change to, given what has arrived since `before` in fetches of `current` bytes.
    pub fn better_size(&self, before: &Self, current: u64) -> Option<u64> {
        let since = |count: fn(&Self) -> u64| count(self).saturating_sub(count(before));
        let wire = since(|counts| counts.wire_bytes);
        let unpacked = since(|counts| counts.message_bytes + counts.messages * MESSAGE_OVERHEAD_BYTES);
        let fitting = UNPACKED_BYTES.saturating_mul(wire).checked_div(unpacked)?.clamp(SMALLEST_BYTES, LARGEST_BYTES);
        let responses_are_full = wire >= since(|counts| counts.responses) * current / 2;
        let too_small = responses_are_full && fitting >= current * WORTHWHILE_FACTOR;
        let too_large = unpacked >= UNPACKED_BYTES && fitting * WORTHWHILE_FACTOR <= current;
        (too_small || too_large).then_some(fitting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn better(current: u64, responses: u64, wire_bytes: u64, messages: u64, each: u64) -> Option<u64> {
        let after =
            Statistics { responses, wire_bytes, messages, message_bytes: messages * each, ..Default::default() };
        after.better_size(&Statistics::default(), current)
    }

    #[test]
    fn a_backlog_of_ordinary_records_gets_larger_fetches() {
        let size = better(SMALLEST_BYTES, 500, 10_000_000, 500_000, 150).unwrap();
        assert!((100_000..125_000).contains(&size), "{size}");
        assert_eq!(better(size, 50, 10_000_000, 500_000, 150), None);
        assert_eq!(better(SMALLEST_BYTES, 20, 18_000_000, 20, 900_000), Some(LARGEST_BYTES));
    }

    #[test]
    fn records_that_unpack_a_thousandfold_get_small_fetches() {
        assert_eq!(better(SMALLEST_BYTES, 100, 200_000, 1000, 900_000), None);
        assert_eq!(better(LARGEST_BYTES, 2, 20_000, 100, 900_000), Some(SMALLEST_BYTES));
    }

    #[test]
    fn a_reader_that_keeps_up_is_left_alone() {
        assert_eq!(better(SMALLEST_BYTES, 1000, 300_000, 1000, 150), None);
        assert_eq!(better(LARGEST_BYTES, 2, 200, 0, 0), None);
    }
}
