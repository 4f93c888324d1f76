//! A topic's latest records, read without joining its consumer group or committing anything.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Message, Offset, OffsetSpec, Offsets, Partition, PortResult, Source, Unavailable};
use tokio::time::timeout;

use crate::config::Sections;
use crate::connector::kafka::Scale;
use crate::connector::{probe, wire};
use crate::watch::list_blockers;

const PATIENCE: Duration = Duration::from_secs(30);

/// Up to about `count` records, in equal shares from each partition and within `limits.max_buffer`, numbered as one
/// finite source. `None` if the source is not a topic.
pub async fn recent(sections: &Sections, count: u32) -> PortResult<Option<Vec<Message>>> {
    let Some(topic) = sections.source.topic() else { return Ok(None) };
    probe::topic(&topic).await?;
    let blockers = Blockers::default();
    let source =
        wire::source(sections, Scale::Single, &blockers).map_err(|invalid| Unavailable(invalid.to_string()))?;
    let read = timeout(PATIENCE, read(&*source, count, sections.limits.max_buffer.as_u64())).await;
    let too_slow = Unavailable(format!("the topic was not read in time. {}", list_blockers(&blockers.list())));
    source.close().await;

    let mut messages = read.map_err(|_| too_slow)??;
    interleave(&mut messages);
    for (message, offset) in messages.iter_mut().zip(0..) {
        (message.partition, message.offset, message.origin.log) = (Partition(0), Offset(offset), 1);
    }
    Ok(Some(messages))
}

async fn read(source: &dyn Source, count: u32, mut bytes_left: u64) -> PortResult<Vec<Message>> {
    source.assignment().await;
    let earliest = source.locate(OffsetSpec::Earliest).await?;
    let mut ends = source.locate(OffsetSpec::Latest).await?;
    let first = |partition| earliest.get(&partition).copied().unwrap_or_default();
    ends.retain(|&partition, end| *end > first(partition));
    let share = i64::from(count.div_ceil(ends.len().max(1) as u32));
    let starts: Offsets =
        ends.iter().map(|(&partition, end)| (partition, first(partition).max(Offset(end.0 - share)))).collect();

    let mut messages = Vec::new();
    let mut batches = source.read(starts);
    while !ends.is_empty() && bytes_left > 0 {
        let batch = batches.recv().await.ok_or_else(|| Unavailable("the topic changed while it was read".into()))?;
        let mut reached = batch.reached;
        for message in batch.messages {
            reached.push((message.partition, message.offset.next()));
            if ends.get(&message.partition).is_some_and(|end| message.offset < *end) {
                bytes_left = bytes_left.saturating_sub(message.size_bytes() as u64);
                messages.push(message);
            }
        }
        for (partition, next) in reached {
            if ends.get(&partition).is_some_and(|end| next >= *end) {
                ends.remove(&partition);
            }
        }
    }
    Ok(messages)
}

/// Orders the records as a pipeline that keeps up would meet them: by time, but each partition's by offset.
fn interleave(messages: &mut Vec<Message>) {
    let mut clocks = BTreeMap::new();
    let stamp = |message: Message| {
        let clock = clocks.entry(message.partition).or_insert(i64::MIN);
        *clock = message.origin.timestamp_us.max(*clock);
        (*clock, message)
    };
    let mut stamped: Vec<_> = messages.drain(..).map(stamp).collect();
    stamped.sort_by_key(|(clock, _)| *clock);
    messages.extend(stamped.into_iter().map(|(_, message)| message));
}
