//! Brings the control feed's messages to Control.

use std::collections::HashMap;
use std::time::Duration;

use actix::Addr;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::{CatchUp, Control, Heard};
use crate::port::{ControlFeed, ControlMessage, Unavailable};
use crate::status::blockers::Blockers;

pub(super) type Request = (CatchUp, oneshot::Sender<()>);

/// Listens until `stop`, then closes the feed and drops what `stop` gave.
pub(super) async fn listen(
    feed: Option<Box<dyn ControlFeed>>,
    requests: mpsc::UnboundedReceiver<Request>,
    stop: oneshot::Receiver<oneshot::Sender<()>>,
    control: Addr<Control>,
    blockers: Blockers,
) {
    // Locked only because each attempt of `persist` must borrow it anew.
    let feed = feed.map(Mutex::new);
    let _closed = tokio::select! {
        biased;
        closed = stop => closed,
        () = follow(&feed, requests, control, blockers) => return,
    };
    if let Some(feed) = feed {
        feed.into_inner().close().await;
    }
}

/// Starts by catching up, and does so again on each request. Without a feed, that only makes Control read the store.
async fn follow(
    feed: &Option<Mutex<Box<dyn ControlFeed>>>,
    mut requests: mpsc::UnboundedReceiver<Request>,
    control: Addr<Control>,
    blockers: Blockers,
) {
    let mut pending: Option<Request> = None;
    loop {
        let mut backlog = match feed {
            Some(feed) => blockers.persist("control backlog", || async { feed.lock().await.catch_up().await }).await,
            None => Vec::new(),
        };
        merge_partitions(&mut backlog);
        deliver(backlog, &control, &blockers).await;
        let wait = match (feed, &pending) {
            (Some(feed), Some((request, _))) => feed.lock().await.stragglers(request.published_us),
            _ => Duration::ZERO,
        };
        pending.take_if(|_| wait.is_zero()).map(|(_, done)| done.send(()));
        let due = Instant::now() + wait;
        loop {
            let next = async {
                match feed {
                    Some(feed) => feed.lock().await.next().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                request = requests.recv(), if pending.is_none() => match request {
                    Some(request) => break pending = Some(request),
                    None => return,
                },
                () = sleep_until(due), if pending.is_some() => break,
                messages = next => deliver(messages, &control, &blockers).await,
            }
        }
    }
}

async fn deliver(messages: Vec<ControlMessage>, control: &Addr<Control>, blockers: &Blockers) {
    let hear = || async {
        let heard = Heard(messages.iter().map(|message| (message.origin, message.payload.clone())).collect());
        control.send(heard).await.map_err(|closed| Unavailable(closed.to_string()))?
    };
    blockers.persist("redis control", hear).await;
    messages.into_iter().filter_map(|message| message.ack).for_each(|ack| ack());
}

/// Orders a backlog by time across partitions, and keeps each partition's own order.
fn merge_partitions(backlog: &mut Vec<ControlMessage>) {
    let mut latest = HashMap::new();
    let stamp = |message: ControlMessage| {
        let time = latest.entry(message.origin.partition).or_insert(i64::MIN);
        *time = message.origin.timestamp_us.max(*time);
        (*time, message)
    };
    let mut stamped: Vec<_> = backlog.drain(..).map(stamp).collect();
    stamped.sort_by_key(|(time, _)| *time);
    backlog.extend(stamped.into_iter().map(|(_, message)| message));
}
