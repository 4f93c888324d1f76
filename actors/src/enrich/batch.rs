//! Many records in one request.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, LocalBoxFuture, join};
use tokio::sync::oneshot;

use super::client::{Client, Outgoing};
use super::{Asker, Reply, StartCall};
use crate::flow::health::Fault;
use crate::rules::decide::CallRequest;
use crate::rules::request::{Request, Response};
use crate::rules::state::CallFailure;
use crate::ruleset::LiveCall;

struct Item {
    request: Request,
    key: u64,
    poison: bool,
    sender: Sender,
}

enum Sender {
    Key {
        asker: Asker,
        input: u128,
        cancelled: AbortHandle,
    },
    /// A call that goes through the cache.
    Task(oneshot::Sender<Reply>),
}

impl Item {
    fn is_wanted(&self) -> bool {
        match &self.sender {
            Sender::Key { cancelled, .. } => !cancelled.is_aborted(),
            Sender::Task(reply) => !reply.is_closed(),
        }
    }
}

struct Gathering {
    call: Arc<LiveCall>,
    items: Vec<Item>,
    bytes: usize,
    /// Dropped with the gathering, which ends its timer.
    _open: oneshot::Sender<()>,
}

/// Items share a request only under one version of the rules.
type CallId = *const LiveCall;

#[derive(Default)]
pub(super) struct Batcher(RefCell<BTreeMap<CallId, Gathering>>);

impl Client {
    pub(super) fn gather_for_key(self: &Rc<Self>, StartCall { call, ask, key, cancelled, asker, .. }: StartCall) {
        let sender = Sender::Key { asker, input: ask.input, cancelled: cancelled.handle() };
        self.gather(&call, Item { request: ask.request, key, poison: ask.poison, sender });
    }

    pub(super) async fn gather_for_task(self: &Rc<Self>, call: &Arc<LiveCall>, ask: &CallRequest, key: u64) -> Reply {
        let (reply, answer) = oneshot::channel();
        self.gather(call, Item { request: ask.request.clone(), key, poison: ask.poison, sender: Sender::Task(reply) });
        match answer.await {
            Ok(reply) => reply,
            // Only a runtime that is shutting down drops a batch that somebody waits for.
            Err(_) => std::future::pending().await,
        }
    }

    fn gather(self: &Rc<Self>, call: &Arc<LiveCall>, item: Item) {
        // Alone, a poison item fails fast, and takes no neighbours through the splitting.
        let Some(batch) = call.call.batch.as_ref().filter(|_| !item.poison) else {
            return self.dispatch(call.clone(), vec![item]);
        };
        let (id, bytes) = (Arc::as_ptr(call), item.request.body.as_ref().map_or(0, bytes::Bytes::len));
        if self.batcher.0.borrow().get(&id).is_some_and(|open| open.bytes + bytes > batch.max_bytes) {
            self.flush(id);
        }
        let mut gatherings = self.batcher.0.borrow_mut();
        let gathering = gatherings.entry(id).or_insert_with(|| {
            let ((_open, closed), client, wait) = (oneshot::channel(), self.clone(), batch.wait);
            actix::spawn(async move {
                if tokio::time::timeout(wait, closed).await.is_err() {
                    client.flush(id);
                }
            });
            Gathering { call: call.clone(), items: Vec::new(), bytes: 0, _open }
        });
        gathering.bytes += bytes;
        gathering.items.push(item);
        if gathering.items.len() >= batch.max_items {
            drop(gatherings);
            self.flush(id);
        }
    }

    fn flush(self: &Rc<Self>, id: CallId) {
        let gathering = self.batcher.0.borrow_mut().remove(&id);
        if let Some(Gathering { call, items, .. }) = gathering {
            self.dispatch(call, items);
        }
    }

    fn dispatch(self: &Rc<Self>, call: Arc<LiveCall>, items: Vec<Item>) {
        let client = self.clone();
        actix::spawn(async move { client.send_batch(&call, items).await });
    }

    fn reply(&self, call: &LiveCall, item: Item, reply: Reply) {
        match item.sender {
            Sender::Key { cancelled, .. } if cancelled.is_aborted() => {}
            Sender::Key { asker, input, .. } => self.answer(call, asker, input, reply),
            Sender::Task(task) => drop(task.send(reply)),
        }
    }

    /// Answers every item. A refused batch is halved until only the items at fault fail.
    fn send_batch<'a>(self: &'a Rc<Self>, call: &'a Arc<LiveCall>, mut items: Vec<Item>) -> LocalBoxFuture<'a, ()> {
        async move {
            items.retain(Item::is_wanted);
            let (Some(batch), Some(first)) = (&call.call.batch, items.first()) else { return };
            let (records, key, poison) = (items.len(), first.key, first.poison);
            let wrapped = batch.wrap(items.iter().map(|item| &item.request));
            let outgoing = Outgoing {
                call,
                request: wrapped.as_ref().map_err(String::as_str),
                key,
                records,
                poison,
                idempotency_key: None,
            };
            let digest = |response: Response| {
                let answers: Vec<_> =
                    batch.split(&response, records)?.into_iter().map(|answer| call.call.keep(answer)).collect();
                match answers.first() {
                    Some(Err(cause)) if answers.iter().all(Result::is_err) => Err(cause.clone()),
                    _ => Ok(answers),
                }
            };
            let sent = tokio::select! {
                biased;
                sent = async { self.send(outgoing, &digest, &mut None).await } => Some(sent),
                // The record that is no longer wanted may be the one that held up the rest.
                () = any_unwanted(&items) => None,
            };
            match sent {
                None => self.send_batch(call, items).await,
                Some(Ok(answers)) => {
                    call.metrics.batched.inc_by(records as u64 - 1);
                    for (item, answer) in items.into_iter().zip(answers) {
                        self.reply(call, item, answer.map_err(|cause| CallFailure { cause, poison: false }));
                    }
                }
                Some(Err(setback)) if records > 1 && setback.fault != Fault::Unusable => {
                    let second_half = items.split_off(records / 2);
                    join(self.send_batch(call, items), self.send_batch(call, second_half)).await;
                }
                Some(Err(setback)) => {
                    let failure = CallFailure::from(setback);
                    items.into_iter().for_each(|item| self.reply(call, item, Err(failure.clone())));
                }
            }
        }
        .boxed_local()
    }
}

/// Looks now and then, which costs a batch that is answered promptly nothing.
async fn any_unwanted(items: &[Item]) {
    while items.iter().all(Item::is_wanted) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
