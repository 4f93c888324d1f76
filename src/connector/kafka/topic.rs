//! What a cluster says about one topic: its identity, its partitions and their offsets.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset as Mark, TopicPartitionList};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Offset, OffsetSpec, Offsets, Partition, PortResult, Unavailable};
use tokio::sync::watch;

use super::connection::{Connection, Role};
use super::context::{Context, serve_events};
use super::reader::Progress;
use super::{fetch_size, ffi};
use crate::connector::thread;

pub const PATIENCE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(700);
/// librdkafka follows a topic into its re-creation and fetches on at the old offsets, but only after an error and
/// `fetch.error.backoff.ms`. So whatever it has fetched is from the topic that was seen less than this long ago.
const TRUSTED_FOR: Duration = Duration::from_millis(950);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Never 0 or `u64::MAX`, so that it can serve as an `Origin::log`.
    pub id: u64,
    pub partitions: usize,
}

#[derive(Clone, Copy)]
struct Sighting {
    shape: Shape,
    asked: Instant,
}

/// Has a client of its own, so that no question waits behind a fetch or a rebalance.
pub struct Topic {
    pub name: String,
    pub connection: Connection,
    pub blockers: Blockers,
    /// Handed on from one reader to the next.
    pub fetch_bytes: AtomicU64,
    /// What the latest reader has learned. Each reader brings its own, so that an old one cannot write to it.
    pub progress: Mutex<Arc<Mutex<Progress>>>,
    context: Context,
    client: KafkaResult<BaseConsumer<Context>>,
    sighting: watch::Sender<Option<Sighting>>,
    /// The broker that is asked, for as long as it answers. Two brokers could disagree for a moment.
    witness: Mutex<Option<i32>>,
}

impl Topic {
    /// `group` is the one whose offsets are [`OffsetSpec::Committed`].
    pub fn new(connection: &Connection, name: &str, group: Option<&str>, blockers: Blockers) -> Arc<Self> {
        let context = Context::new(connection);
        Arc::new(Self {
            name: name.into(),
            connection: connection.clone(),
            blockers,
            fetch_bytes: AtomicU64::new(fetch_size::SMALLEST_BYTES),
            progress: Mutex::default(),
            client: connection.config(Role::Scout(group)).create_with_context(context.clone()),
            context,
            sighting: watch::Sender::new(None),
            witness: Mutex::new(None),
        })
    }

    /// Keeps looking at the topic, and names it as blocking while it is out of reach, until nobody else holds it.
    pub fn watched(self: Arc<Self>) -> Arc<Self> {
        let topic = self.clone();
        thread::spawn("kafka-watch", move || {
            let subject = format!("kafka topic {}", topic.name);
            while Arc::strong_count(&topic) > 1 {
                let started = Instant::now();
                match topic.look() {
                    Ok((_, 0)) => topic.blockers.clear(&subject),
                    Ok((_, leaderless)) => {
                        topic
                            .blockers
                            .set(&subject, format!("partitions without a leader: {leaderless}; check the brokers"));
                    }
                    Err(error) => topic.blockers.set(&subject, error.0),
                }
                std::thread::sleep(LOOK_EVERY.saturating_sub(started.elapsed()));
            }
            topic.blockers.clear(&subject);
        });
        self
    }

    /// As last seen.
    pub fn shape(&self) -> Option<Shape> {
        self.sighting.borrow().map(|sighting| sighting.shape)
    }

    async fn sighted(&self, wanted: impl Fn(&Sighting) -> bool) -> Shape {
        let mut sightings = self.sighting.subscribe();
        let found = sightings.wait_for(|sighting| sighting.as_ref().is_some_and(&wanted)).await;
        found.ok().and_then(|sighting| *sighting).expect("`self` holds the sender").shape
    }

    /// Waits until the topic has a shape other than `known`.
    pub async fn reshaped(&self, known: Option<Shape>) -> Shape {
        self.sighted(|sighting| Some(sighting.shape) != known).await
    }

    /// The id of the topic that everything fetched before `moment` came from. Waits only if the watcher is behind.
    pub async fn id_at(&self, moment: Instant) -> u64 {
        self.sighted(|sighting| moment < sighting.asked + TRUSTED_FOR).await.id
    }

    /// Runs blocking questions away from the caller's thread.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        question: impl FnOnce(&Self) -> PortResult<T> + Send + 'static,
    ) -> PortResult<T> {
        let topic = self.clone();
        tokio::task::spawn_blocking(move || question(&topic)).await.map_err(|error| Unavailable(error.to_string()))?
    }

    pub async fn locate(self: &Arc<Self>, spec: OffsetSpec) -> PortResult<Offsets> {
        self.ask(move |topic| topic.offsets(topic.look()?.0, spec)).await
    }

    fn client(&self) -> PortResult<&BaseConsumer<Context>> {
        self.client.as_ref().map_err(|error| self.context.explain(error))
    }

    /// The topic's shape now, and how many of its partitions have no leader.
    pub fn look(&self) -> PortResult<(Shape, usize)> {
        let client = self.client()?;
        if self.shape().is_none() {
            self.context.give_token(client.client())?;
        }
        let asked = Instant::now();
        let description = self.describe(client);
        serve_events(client);
        let description = description.map_err(|code| self.context.explain_code(code))?;
        self.context.forget_trouble();
        let mut shape = Shape { id: description.id.clamp(1, u64::MAX - 1), partitions: description.partitions };
        if let Some(known) = self.shape().filter(|known| known.id == shape.id) {
            // A topic never shrinks, but a broker can be behind.
            shape.partitions = shape.partitions.max(known.partitions);
        }
        if self.shape().is_some_and(|known| known != shape) {
            self.refresh_leaders(client);
        }
        self.sighting.send_modify(|latest| {
            if latest.is_none_or(|latest| latest.asked <= asked) {
                *latest = Some(Sighting { shape, asked });
            }
        });
        Ok((shape, description.leaderless))
    }

    fn describe(&self, client: &BaseConsumer<Context>) -> Result<ffi::Description, Code> {
        let known = *self.witness.lock();
        let broker = known.map_or_else(|| self.find_witness(client), Ok)?;
        let description = ffi::describe(client, broker, &self.name, PATIENCE);
        *self.witness.lock() = description.is_ok().then_some(broker);
        description
    }

    /// Left to itself librdkafka would ask the controller, which its built-in cluster does not have.
    fn find_witness(&self, client: &BaseConsumer<Context>) -> Result<i32, Code> {
        let metadata = client.fetch_metadata(Some(&self.name), PATIENCE);
        let metadata = metadata.map_err(|error| error.rdkafka_error_code().unwrap_or(Code::Fail))?;
        let answered = metadata.brokers().iter().find(|broker| broker.id() == metadata.orig_broker_id());
        answered.or(fastrand::choice(metadata.brokers())).map(|broker| broker.id()).ok_or(Code::AllBrokersDown)
    }

    /// Offsets are asked of the leaders that the client remembers. If this fails, so does the next question.
    fn refresh_leaders(&self, client: &BaseConsumer<Context>) {
        let _ = client.fetch_metadata(Some(&self.name), PATIENCE);
    }

    fn all_at(&self, shape: Shape, mark: Mark) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(&self.name, 0, shape.partitions as i32 - 1);
        list.set_all_offsets(mark).map(|()| list)
    }

    /// The text that the group keeps beside each partition's offset.
    pub fn committed_metadata(&self) -> PortResult<Vec<String>> {
        let (client, shape) = (self.client()?, self.look()?.0);
        let list = self.all_at(shape, Mark::Invalid).and_then(|list| client.committed_offsets(list, PATIENCE));
        let list = list.map_err(|error| self.context.explain(&error))?;
        Ok(list.elements().iter().map(|element| element.metadata().to_owned()).collect())
    }

    /// One request to each leader, for all of its partitions.
    pub fn offsets(&self, shape: Shape, spec: OffsetSpec) -> PortResult<Offsets> {
        let client = self.client()?;
        let all_at = |mark| self.all_at(shape, mark);
        let at = |mark| all_at(mark).and_then(|list| client.offsets_for_times(list, PATIENCE)).and_then(offsets_in);
        let found = match spec {
            OffsetSpec::Earliest => at(Mark::Beginning),
            OffsetSpec::Latest => at(Mark::End),
            // The ends are asked for first, so that a record that arrives in between is not passed over.
            OffsetSpec::Time(time) => at(Mark::End).and_then(|mut offsets| {
                offsets.extend(at(Mark::Offset(time.timestamp_millis().max(0)))?);
                Ok(offsets)
            }),
            OffsetSpec::Committed => {
                all_at(Mark::Invalid).and_then(|list| client.committed_offsets(list, PATIENCE)).and_then(offsets_in)
            }
        };
        match found {
            Ok(found) if spec == OffsetSpec::Committed || found.len() == shape.partitions => Ok(found),
            failed => {
                self.refresh_leaders(client);
                let code = failed.err().and_then(|error| error.rdkafka_error_code());
                Err(self.context.explain_code(code.unwrap_or(Code::LeaderNotAvailable)))
            }
        }
    }
}

fn offsets_in(list: TopicPartitionList) -> KafkaResult<Offsets> {
    let mut offsets = Offsets::new();
    for element in list.elements() {
        element.error()?;
        if let Mark::Offset(offset) = element.offset() {
            offsets.insert(Partition(element.partition()), Offset(offset));
        }
    }
    Ok(offsets)
}

/// Tries the brokers, the credentials and the topic. Tells what was found, or what to fix.
pub async fn probe(connection: &Connection, topic: &str) -> PortResult<String> {
    let ends = Topic::new(connection, topic, None, Blockers::default()).locate(OffsetSpec::Latest).await?;
    Ok(format!("topic {topic} has {} partition{}", ends.len(), if ends.len() == 1 { "" } else { "s" }))
}
