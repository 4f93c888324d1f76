//! An endless stream of a subscription's messages. Google's client retries in silence, so that a wrong endpoint looks
//! like an idle topic; here each failure is named.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt, unfold};
use google_cloud_pubsub::model::Message;
use google_cloud_pubsub::subscriber::handler::Handler;
use google_cloud_pubsub::subscriber::{MessageStream, ShutdownToken};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Offset, Origin, Partition, PortResult};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::attempts::Attempts;
use super::hang_up::{Line, spawning_on};
use super::subscription::{PubSubSettings, Subscription};
use crate::connector::google::access::{ProbeError, is_emulator};

/// How far ahead leases are extended, and so how long a crashed instance's messages stay away.
pub const LEASE: Duration = Duration::from_secs(15);
const CLOSE_DEADLINE: Duration = Duration::from_secs(3);
const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// A new stream that has not failed for this long is taken to work.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
const CHECK_WHEN_QUIET_FOR: Duration = Duration::from_secs(10);
/// So many attempts to open a stream between two checks, with no message, suggest that streams are refused.
const SUSPECT_ATTEMPTS: u32 = 3;

/// Dropping the handler gives the message back.
pub type Delivery = (Message, Handler);

/// `None` until the first attempt to open a stream has ended.
pub type Health = watch::Receiver<Option<PortResult<Opened>>>;

#[derive(Clone)]
pub struct Opened {
    pub at: Instant,
    token: ShutdownToken,
}

/// How much the server is asked to leave unacknowledged at most.
#[derive(Clone, Copy)]
pub struct Window {
    pub messages: usize,
    pub bytes: usize,
}

pub struct Pull {
    /// Nothing happens until it is polled. Being a stream, it is safe to stop waiting for it.
    pub deliveries: BoxStream<'static, Delivery>,
    pub health: Health,
    line: Option<Line>,
}

impl Pull {
    pub fn new(settings: Arc<PubSubSettings>, window: Window, blockers: Blockers) -> Self {
        let (report, health) = watch::channel(None);
        let (line, runtime) = is_emulator(&settings.url()).then(Line::open).unzip();
        let puller = Puller { settings, window, blockers, runtime, health: report, open: None, is_blocking: false };
        let deliveries = unfold(Box::new(puller), |mut puller| async { Some((puller.next().await, puller)) });
        Self { deliveries: deliveries.boxed(), health, line }
    }

    /// Ends the stream before `give_back` drops the handlers, so that their messages do not return to it. Then waits
    /// for the last acknowledgements to be sent.
    pub async fn close(self, give_back: impl FnOnce()) {
        if let Some(line) = self.line {
            line.hang_up().await;
        }
        drop(self.deliveries);
        give_back();
        let health = self.health.borrow().clone();
        if let Some(Ok(stream)) = health {
            let _ = timeout(CLOSE_DEADLINE, stream.token.shutdown()).await;
        }
    }
}

pub fn origin(message: &Message) -> Origin {
    let id = &message.message_id;
    let offset = id.parse().unwrap_or_else(|_| (xxh3_64(id.as_bytes()) >> 1) as i64);
    let timestamp_us =
        message.publish_time.map_or(0, |time| time.seconds() * 1_000_000 + i64::from(time.nanos() / 1000));
    Origin { log: Origin::UNORDERED, partition: Partition(0), offset: Offset(offset), timestamp_us }
}

struct Puller {
    settings: Arc<PubSubSettings>,
    window: Window,
    blockers: Blockers,
    /// That of the [`Line`].
    runtime: Option<Handle>,
    health: watch::Sender<Option<PortResult<Opened>>>,
    open: Option<(Subscription, MessageStream)>,
    is_blocking: bool,
}

impl Puller {
    async fn next(&mut self) -> Delivery {
        loop {
            match self.receive().await {
                Ok(Some(delivery)) => return delivery,
                Ok(None) => {}
                Err(error) => {
                    self.blockers.set(&self.settings.subject(), error.to_string());
                    self.is_blocking = true;
                    self.health.send_replace(Some(Err(error.into())));
                }
            }
            // Messages of the old stream keep their leases, and can still be acknowledged.
            self.open = None;
            Box::pin(sleep(REOPEN_AFTER)).await;
        }
    }

    /// `None` when the server has ended the stream.
    async fn receive(&mut self) -> Result<Option<Delivery>, ProbeError> {
        let (subscription, stream) = match &mut self.open {
            Some(open) => open,
            None => {
                let opened = Box::pin(self.subscribe()).await?;
                self.open.insert(opened)
            }
        };
        let mut unblock = || {
            if std::mem::take(&mut self.is_blocking) {
                self.blockers.clear(&self.settings.subject());
            }
        };
        let attempts = Attempts::new();
        let watchdog = async {
            let mut quiet_for = SETTLED_AFTER;
            loop {
                let checked = match attempts.reach(SUSPECT_ATTEMPTS, quiet_for).await {
                    true => Box::pin(subscription.try_stream()).await,
                    false if quiet_for == SETTLED_AFTER => Ok(()),
                    false => Box::pin(subscription.check()).await,
                };
                if let Err(error) = checked {
                    return error;
                }
                unblock();
                quiet_for = CHECK_WHEN_QUIET_FOR;
            }
        };
        let next = tokio::select! {
            biased;
            next = attempts.during(spawning_on(self.runtime.as_ref(), stream.next())) => next,
            error = watchdog => return Err(error),
        };
        let next = next.transpose().map_err(|error| subscription.explain(&error))?;
        unblock();
        Ok(next)
    }

    async fn subscribe(&self) -> Result<(Subscription, MessageStream), ProbeError> {
        let subscription = Subscription::open(&self.settings).await?;
        let stream = (subscription.subscriber().await?.subscribe(&subscription.name))
            .set_max_outstanding_messages(i64::try_from(self.window.messages).unwrap_or(i64::MAX))
            .set_max_outstanding_bytes(i64::try_from(self.window.bytes).unwrap_or(i64::MAX))
            .set_max_lease_extension(LEASE)
            // A gate may stay closed for days.
            .set_max_lease(Duration::MAX)
            .build();
        self.health.send_replace(Some(Ok(Opened { at: Instant::now(), token: stream.shutdown_token() })));
        Ok((subscription, stream))
    }
}

impl Drop for Puller {
    fn drop(&mut self) {
        if self.is_blocking {
            self.blockers.clear(&self.settings.subject());
        }
    }
}
