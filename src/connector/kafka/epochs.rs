//! Finds out whether a log still holds what was read from it.
//!
//! After an unclean leader election a log can lose its tail and then grow past its old end, which offsets alone do not
//! show. The leader knows where each earlier leader's records end.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use sluicebox_actors::port::{LeaderEpoch, Offset, Offsets, Partition, PortResult};

use super::connection::Role;
use super::context::{Context, serve_events};
use super::fetch_size;
use super::ffi::Fetch;
use super::topic::{PATIENCE, Topic};

const TICK: Duration = Duration::from_millis(20);

/// See [`Source::truncations`](sluicebox_actors::port::Source::truncations).
///
/// librdkafka asks where an epoch ended only as part of a seek, and then goes to that offset if it is the lower. So the
/// answer is wherever the first fetch after the seek lands.
pub fn truncations(topic: &Topic, read: &BTreeMap<Partition, (Offset, LeaderEpoch)>) -> PortResult<Offsets> {
    let context = Context::new(&topic.connection);
    let mut config = topic.connection.config(Role::Reader { fetch_bytes: fetch_size::SMALLEST_BYTES });
    config.set("auto.offset.reset", "earliest").set("fetch.wait.max.ms", "10");
    let client: BaseConsumer<Context> =
        config.create_with_context(context.clone()).map_err(|it| context.explain(&it))?;
    context.give_token(client.client())?;
    let explain = |code| {
        serve_events(&client);
        context.explain_code(code)
    };
    let starts: Offsets = read.iter().map(|(&partition, &(offset, _))| (partition, offset)).collect();
    let mut fetch = Fetch::start(&client, &topic.name, &starts).map_err(explain)?;
    fetch.seek(read, PATIENCE).map_err(explain)?;

    let (mut landed, deadline) = (Offsets::new(), Instant::now() + 3 * PATIENCE);
    while landed.len() < read.len() {
        if Instant::now() >= deadline {
            return Err(explain(Code::OperationTimedOut));
        }
        let mut taken = Vec::new();
        fetch.take(1, TICK, &mut taken);
        let Some((partition, offset, error)) = taken.pop().map(|it| (it.partition(), it.offset(), it.error())) else {
            continue;
        };
        drop(taken);
        if let Some(code) = error.filter(|&code| code != Code::PartitionEOF) {
            return Err(explain(code));
        }
        landed.entry(partition).or_insert(offset);
        fetch.stop(partition);
    }
    landed.retain(|partition, offset| starts.get(partition).is_some_and(|start| *offset < *start));
    Ok(landed)
}
