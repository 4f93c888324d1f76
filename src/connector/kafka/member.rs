//! Holds this instance's place in the consumer group, on a thread of its own. It never fetches and always polls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientContext, Offset as Mark, TopicPartitionList};
use sluicebox_actors::port::{Assignment, Offset, OffsetSpec, Partition};
use tokio::sync::{mpsc, oneshot};

use super::connection::Role;
use super::context::{Context, is_connection_trouble};
use super::topic::{PATIENCE, Topic};
use crate::connector::thread;

const TICK: Duration = Duration::from_millis(100);
const COMMIT_EVERY: Duration = Duration::from_millis(500);
/// The engine lets go of revoked partitions within five seconds.
const RELEASE_PATIENCE: Duration = Duration::from_secs(6);
const JOIN_PATIENCE: Duration = Duration::from_secs(5);
const NOT_JOINED: &str = "no assignment has come; unless the group is waiting for a member that has gone, check that \
    it has a coordinator, which takes as many brokers as their `offsets.topic.replication.factor`";

pub struct Member {
    shared: Arc<Shared>,
    assignments: tokio::sync::Mutex<mpsc::UnboundedReceiver<Assignment>>,
}

struct Shared {
    topic: Arc<Topic>,
    group: String,
    subscribes: bool,
    /// For each partition, an offset and the id of the topic that it belongs to.
    wanted: Mutex<BTreeMap<Partition, (u64, Offset)>>,
    /// The text that the group keeps beside each offset.
    metadata: Mutex<String>,
    closing: AtomicBool,
}

impl Member {
    /// A member that does not subscribe owns every partition, and uses the group only to keep offsets.
    pub fn start(topic: &Arc<Topic>, group: &str, subscribes: bool) -> Self {
        let shared = Arc::new(Shared {
            topic: topic.clone(),
            group: group.into(),
            subscribes,
            wanted: Mutex::default(),
            metadata: Mutex::default(),
            closing: AtomicBool::new(false),
        });
        let (assignments, receiver) = mpsc::unbounded_channel();
        let seat = Seat {
            shared: shared.clone(),
            context: Context::new(&topic.connection),
            assignments,
            holding: Arc::default(),
        };
        thread::spawn("kafka-group", move || seat.run());
        Self { shared, assignments: receiver.into() }
    }

    pub async fn assignment(&self) -> Assignment {
        let next = self.assignments.lock().await.recv().await;
        match next {
            Some(assignment) => assignment,
            None => std::future::pending().await,
        }
    }

    /// Offsets that have not moved are sent too: a group without members forgets those that are not renewed.
    pub fn commit(&self, offsets: impl Iterator<Item = (Partition, (u64, Offset))>) {
        self.shared.wanted.lock().extend(offsets);
    }

    pub fn set_metadata(&self, text: String) {
        *self.shared.metadata.lock() = text;
    }

    /// Commits and leaves the group, or gives up on a broker that does not answer.
    pub async fn close(&self) {
        self.shared.closing.store(true, Ordering::Relaxed);
        let left = async { while self.assignments.lock().await.recv().await.is_some() {} };
        let _ = tokio::time::timeout(PATIENCE, left).await;
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Holding {
    /// `None` until the group has spoken.
    owned: Option<BTreeSet<Partition>>,
    announced: Option<(u64, Vec<Partition>)>,
}

/// The member's thread, and the context in which librdkafka calls it back.
#[derive(Clone)]
struct Seat {
    shared: Arc<Shared>,
    context: Context,
    assignments: mpsc::UnboundedSender<Assignment>,
    holding: Arc<Mutex<Holding>>,
}

impl Seat {
    fn closing(&self) -> bool {
        self.shared.closing.load(Ordering::Relaxed)
    }

    fn subject(&self) -> String {
        format!("kafka group {}", self.shared.group)
    }

    fn joining_subject(&self) -> String {
        format!("joining {}", self.subject())
    }

    fn run(self) {
        while !self.closing() {
            if thread::wait(TICK, self.shared.topic.reshaped(None)).is_some()
                && let Err(error) = self.serve()
            {
                self.shared.topic.blockers.set(&self.subject(), self.context.explain(&error).0);
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }

    /// Returns on closing, or when the client is beyond repair. Dropping the client leaves the group.
    fn serve(&self) -> KafkaResult<()> {
        let Shared { topic, group, subscribes, .. } = &*self.shared;
        let role = if *subscribes { Role::Member(group) } else { Role::Scout(Some(group)) };
        let client: BaseConsumer<Self> = topic.connection.config(role).create_with_context(self.clone())?;
        if *subscribes {
            client.subscribe(&[&topic.name])?;
        }
        let (mut inquired, mut committed) = (Instant::now(), Instant::now());
        while !self.closing() {
            if *subscribes && inquired.elapsed() >= JOIN_PATIENCE && self.holding.lock().owned.is_none() {
                self.inquire();
                inquired = Instant::now();
            }
            self.announce();
            self.context.renew_password(client.client());
            match client.poll(TICK) {
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => return Err(error),
                Some(Err(error)) => self.report(&error),
                _ => {}
            }
            if committed.elapsed() >= COMMIT_EVERY {
                self.commit(&client);
                committed = Instant::now();
            }
        }
        self.commit(&client);
        Ok(())
    }

    /// The group has said nothing so far. Under KIP-848 that is also how an empty assignment looks.
    fn inquire(&self) {
        let topic = &self.shared.topic;
        let has_coordinator = |shape| topic.offsets(shape, OffsetSpec::Committed).is_ok();
        if topic.connection.uses_kip_848() && topic.shape().is_some_and(has_coordinator) {
            self.gain(BTreeSet::new());
        } else {
            topic.blockers.set(&self.joining_subject(), NOT_JOINED);
        }
    }

    fn gain(&self, partitions: BTreeSet<Partition>) {
        self.holding.lock().owned.get_or_insert_default().extend(partitions);
        self.shared.topic.blockers.clear(&self.joining_subject());
    }

    fn report(&self, error: &KafkaError) {
        // The topic's watcher names the first two kinds, and a rebalance ends by itself.
        let passing = error.rdkafka_error_code().is_some_and(|code| {
            is_connection_trouble(code)
                || matches!(code, Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition)
                || matches!(code, Code::RebalanceInProgress | Code::IllegalGeneration | Code::StaleMemberEpoch)
        });
        if !passing {
            self.shared.topic.blockers.set(&self.subject(), self.context.explain(error).0);
        }
    }

    /// Tells the engine what is owned now, if that is news. The result resolves once the engine has let go of the rest.
    fn announce(&self) -> Option<oneshot::Receiver<()>> {
        let shape = self.shared.topic.shape()?;
        let mut holding = self.holding.lock();
        let partitions: Vec<_> = match self.shared.subscribes {
            true => holding.owned.as_ref()?.range(..Partition(shape.partitions as i32)).copied().collect(),
            false => Partition::all(shape.partitions).collect(),
        };
        let news = Some((shape.id, partitions.clone()));
        if holding.announced == news || self.closing() {
            return None;
        }
        holding.announced = news;
        let (released, release) = oneshot::channel();
        self.assignments.send(Assignment { topic_id: shape.id, partitions, released: Some(released) }).ok()?;
        Some(release)
    }

    fn commit(&self, client: &BaseConsumer<Self>) {
        let Shared { topic, wanted, metadata, .. } = &*self.shared;
        let topic_id = topic.shape().map(|shape| shape.id);
        let mut due = std::mem::take(&mut *wanted.lock());
        due.retain(|_, (id, _)| Some(*id) == topic_id);
        if due.is_empty() {
            return;
        }
        let mut list = TopicPartitionList::new();
        let listed = due.iter().try_for_each(|(&partition, &(_, offset))| {
            let mut element = list.add_partition(&topic.name, partition.0);
            element.set_metadata(&*metadata.lock());
            element.set_offset(Mark::Offset(offset.0))
        });
        match listed.and_then(|()| client.commit(&list, CommitMode::Sync)) {
            Ok(()) => topic.blockers.clear(&self.subject()),
            Err(error) => {
                self.report(&error);
                let mut wanted = wanted.lock();
                due.append(&mut wanted);
                *wanted = due;
            }
        }
    }
}

impl ClientContext for Seat {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.context.generate_oauth_token(config)
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ConsumerContext for Seat {
    fn pre_rebalance(&self, client: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(revoked) = rebalance else { return };
        let revoked = partitions_in(revoked);
        self.holding.lock().owned.get_or_insert_default().retain(|partition| !revoked.contains(partition));
        if let Some(release) = self.announce() {
            thread::wait(RELEASE_PATIENCE, release);
        }
        if !client.assignment_lost() {
            self.commit(client);
        }
        self.shared.wanted.lock().retain(|partition, _| !revoked.contains(partition));
    }

    fn post_rebalance(&self, client: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(assigned) = rebalance else { return };
        self.gain(partitions_in(assigned));
        self.shared.topic.blockers.clear(&self.subject());
        if let Err(error) = client.pause(assigned) {
            self.report(&error);
        }
    }
}

fn partitions_in(list: &TopicPartitionList) -> BTreeSet<Partition> {
    list.elements().iter().map(|element| Partition(element.partition())).collect()
}
