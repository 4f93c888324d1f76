//! **Control** owns the gate and the rules in force, and tells Ingest when they change. It is on no record's path.
//!
//! Commands, from the control feed or the API, change one [`Document`] in the store by compare-and-swap, so that each
//! applies once and in one order for all instances. It handles one command at a time. While the store is away,
//! API commands fail and the feed waits.

mod command;
mod document;
mod feed;
#[cfg(test)]
mod fuzz;
pub mod mode;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use chrono::Utc;
use tokio::sync::{mpsc, oneshot, watch};

use crate::flow::gate::Gate;
use crate::live::ruleset::Ruleset;
use crate::port::{self, CommandMark, ControlFeed, DocumentName, Origin, PortResult, Store, Unavailable, Version};
use crate::rules::spec::{Invalid, RulesSpec};
use crate::services::Services;
use crate::status::blockers::one_line;
use crate::status::error::Error;
use crate::status::view::RulesVersion;
use command::Command;
use document::{Document, FileRules};

/// How often it looks for commands that reached other instances.
const POLL: Duration = Duration::from_millis(200);

/// For Ingest. The first comes once the control feed is read to its end.
#[derive(Message, Clone)]
#[rtype(result = "()")]
pub struct Directive {
    pub gate: Gate,
    /// `None` while this instance cannot run the rules in force.
    pub ruleset: Option<Arc<Ruleset>>,
}

#[derive(Message)]
#[rtype(result = "Result<(), Error>")]
pub enum Request {
    SetGate(Gate),
    /// Each is refused if a version is `expected`, and another is in force.
    SetRules {
        rules: Box<RulesSpec>,
        expected: Option<u64>,
    },
    /// To the named version, or else to before the latest change that is not undone yet.
    Rollback {
        to: Option<u64>,
        expected: Option<u64>,
    },
    /// Only counted, so that its loss can be noticed.
    Erasure,
}

/// Compares the store with the source's mark, before a new process takes its first record.
#[derive(Message)]
#[rtype(result = "PortResult<()>")]
pub struct Reconcile(pub CommandMark);

/// The rules in force, for those who only read them. `None` while this instance cannot run them.
pub type RulesInForce = watch::Receiver<Option<Arc<Ruleset>>>;

/// Answered once every command given before some records has been passed on as a [`Directive`].
#[derive(Message)]
#[rtype(result = "()")]
pub struct CatchUp {
    published_us: i64,
}

impl CatchUp {
    pub fn with<'a>(records: impl Iterator<Item = &'a port::Message>) -> Self {
        let newest = records.map(|record| record.origin.timestamp_us).max();
        // A record that claims a time still to come was published by now all the same.
        Self { published_us: newest.unwrap_or_default().min(Utc::now().timestamp_micros()) }
    }
}

/// Answered once the feed is closed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct CloseFeed;

#[derive(Message)]
#[rtype(result = "PortResult<()>")]
struct Heard(Vec<(Origin, Vec<u8>)>);

#[derive(Message)]
#[rtype(result = "()")]
struct Poll;

pub struct Control {
    services: Arc<Services>,
    ingest: Recipient<Directive>,
    has_feed: bool,
    /// Asks the feed's task to catch up.
    catch_up: mpsc::UnboundedSender<feed::Request>,
    stop: Option<oneshot::Sender<oneshot::Sender<()>>>,
    /// The document, and its version in the store. `None` until the feed has been read to its end.
    known: Option<(Version, Rc<Document>)>,
    ruleset: watch::Sender<Option<Arc<Ruleset>>>,
}

impl Actor for Control {
    type Context = Context<Self>;
}

impl Control {
    pub fn start(
        services: Arc<Services>,
        feed: Option<Box<dyn ControlFeed>>,
        ingest: Recipient<Directive>,
    ) -> (Addr<Self>, RulesInForce) {
        let (ruleset, in_force) = watch::channel(None);
        let control = Self::create(|ctx| {
            let (catch_up, requests) = mpsc::unbounded_channel();
            let (stop, stopped) = oneshot::channel();
            let has_feed = feed.is_some();
            actix::spawn(feed::listen(feed, requests, stopped, ctx.address(), services.blockers.clone()));
            ctx.notify_later(Poll, POLL);
            Self { services, ingest, has_feed, catch_up, stop: Some(stop), known: None, ruleset }
        });
        (control, in_force)
    }

    /// Stores what `change` makes of the latest document, and adopts the result.
    fn update<T, F>(&self, change: F) -> impl ActorFuture<Self, Output = PortResult<T>> + use<T, F>
    where
        F: Fn(&mut Document) -> T + 'static,
    {
        let (services, known) = (self.services.clone(), self.known.clone());
        let swap = async move {
            let is_first = known.is_none();
            let change = |document: &mut Document| {
                let loaded = is_first
                    .then(|| document.load_file(&services.settings.rules, &services.context, services.clock.now()));
                (loaded, change(document))
            };
            swap(&*services.store, known.unwrap_or_default(), change).await
        };
        swap.into_actor(self).map(|swapped, control, _| {
            let (version, document, (loaded, result)) = swapped?;
            match loaded {
                Some(Err(invalid)) => {
                    control.services.ended.send_replace(Some(Err(invalid.to_string())));
                    return Ok(result);
                }
                Some(Ok(FileRules::Outdated)) => tracing::warn!(
                    "the file's rules were loaded before and a later file has replaced them, so they are not applied; \
                    to return to them, use `sluicebox ctl rules set`"
                ),
                Some(Ok(FileRules::Current)) | None => {}
            }
            control.adopt(version, document);
            Ok(result)
        })
    }

    fn adopt(&mut self, version: Version, document: Rc<Document>) {
        let before = self.known.replace((version, document.clone())).map(|(_, before)| before);
        if before.as_ref().is_some_and(|before| Rc::ptr_eq(before, &document)) {
            return;
        }
        let (gate, reason) = document.gate.clone().unwrap_or_else(|| match self.has_feed {
            true => (Gate::Waiting, "no control message was ever seen".into()),
            false => (Gate::Enabled, "there is no control section".into()),
        });
        if before.as_ref().is_none_or(|before| before.gate != document.gate) {
            tracing::info!("the gate is {gate}: {}", one_line(&reason));
        }
        let is_new = |live: &&RulesVersion| before.as_ref().is_none_or(|before| before.history.first() != Some(live));
        if let Some(live) = document.history.first().filter(is_new) {
            self.take_up(live);
        }
        {
            let mut snapshot = self.services.snapshot.lock();
            snapshot.status.gate = gate;
            snapshot.status.gate_reason = reason;
            snapshot.status.rules_version = document.rules_version();
            snapshot.history = document.history.clone();
        }
        self.services
            .source
            .set_command_mark(CommandMark { count: document.api_changes, is_open: gate == Gate::Enabled });
        self.ingest.do_send(Directive { gate, ruleset: self.ruleset.borrow().clone() });
    }

    fn take_up(&self, live: &RulesVersion) {
        let Services { context, blockers, metrics, clock, snapshot, .. } = &*self.services;
        let compiled = mode::compile(&live.rules, context, Some(live));
        let error = compiled
            .as_ref()
            .err()
            .map(|invalid| format!("this instance cannot run version {}: {invalid}", live.version));
        blockers.update("rules", error);
        let (rules, mode) = compiled.ok().unzip();
        let coalescing = mode.map(|mode| mode.coalescing);
        let because = coalescing.as_ref().map(|mode| format!("; coalescing is {mode}")).unwrap_or_default();
        tracing::info!("rules version {} is in force (from: {}){because}", live.version, live.from);
        snapshot.lock().status.coalescing = coalescing;
        let before = self.ruleset.borrow().clone();
        self.ruleset
            .send_replace(rules.map(|rules| Arc::new(Ruleset::new(rules, before.as_deref(), metrics, clock.now_ms()))));
    }
}

/// The rules that the store says are in force.
pub async fn stored_rules(store: &dyn Store) -> PortResult<Option<RulesSpec>> {
    let (_, document, ()) = swap(store, Default::default(), |_| ()).await?;
    Ok(document.history.first().map(|live| live.rules.clone()))
}

async fn swap<T>(
    store: &dyn Store,
    known: (Version, Rc<Document>),
    change: impl Fn(&mut Document) -> T,
) -> PortResult<(Version, Rc<Document>, T)> {
    loop {
        let (version, text) = store.document(DocumentName::Control, known.0).await?;
        let unreadable = |error| Unavailable(format!("the control document in Redis is unreadable: {error}"));
        let stored = match text {
            Some(text) => Rc::new(serde_json::from_str::<Document>(&text).map_err(unreadable)?),
            None if version == known.0 => known.1.clone(),
            None => Rc::default(),
        };
        // A store that lost its tail gets back what this instance remembers: a pause must not undo itself.
        let mut document = Document::clone(if stored.revision < known.1.revision { &known.1 } else { &stored });
        let result = change(&mut document);
        if document == *stored {
            return Ok((version, stored, result));
        }
        document.revision += 1;
        let next = Version::fresh();
        if store
            .swap_document(DocumentName::Control, version, next, &serde_json::to_string(&document).map_err(unreadable)?)
            .await?
        {
            return Ok((next, Rc::new(document), result));
        }
    }
}

impl Handler<Poll> for Control {
    type Result = ();

    fn handle(&mut self, _: Poll, ctx: &mut Context<Self>) {
        if self.known.is_none() {
            ctx.notify_later(Poll, POLL);
            return;
        }
        ctx.wait(self.update(|_| ()).map(|result, control, ctx| {
            control.services.blockers.update("redis control", result.err().map(|error| error.0));
            ctx.notify_later(Poll, POLL);
        }));
    }
}

impl Handler<Heard> for Control {
    type Result = AtomicResponse<Self, PortResult<()>>;

    fn handle(&mut self, Heard(messages): Heard, _: &mut Context<Self>) -> Self::Result {
        let services = self.services.clone();
        let hear_all = move |document: &mut Document| {
            let mut errors = Vec::new();
            for (origin, payload) in &messages {
                if !document.has_heard(origin) {
                    let error =
                        document.hear(*origin, Command::parse(payload), &services.context, services.clock.now());
                    errors.push((origin.offset, error));
                }
            }
            errors
        };
        AtomicResponse::new(Box::pin(self.update(hear_all).map(|errors, control, _| {
            let metrics = &control.services.metrics;
            for (offset, error) in errors? {
                if error.is_some() { &metrics.control_invalid } else { &metrics.control_applied }.inc();
                error.inspect(|error| tracing::warn!("control message {offset}: {}", one_line(error)));
            }
            Ok(())
        })))
    }
}

impl Handler<Request> for Control {
    type Result = AtomicResponse<Self, Result<(), Error>>;

    fn handle(&mut self, request: Request, _: &mut Context<Self>) -> Self::Result {
        let refusal = match &request {
            _ if self.known.is_none() => Some(Error::still_starting()),
            Request::SetGate(Gate::Waiting) => {
                Some(Invalid::new(&["state"], "must be ENABLED, PAUSED or DISABLED").into())
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            return AtomicResponse::new(Box::pin(fut::ready(Err(refusal))));
        }
        let services = self.services.clone();
        let change = move |document: &mut Document| {
            let (before, version, now) = (document.clone(), document.rules_version(), services.clock.now());
            match &request {
                Request::Erasure => {}
                Request::SetGate(gate) => document.set_gate(*gate, "set through the admin API".into()),
                Request::SetRules { expected: Some(seen), .. } | Request::Rollback { expected: Some(seen), .. }
                    if *seen != version =>
                {
                    return Err(Error::Conflict(format!(
                        "version {version} of the rules is in force, not version {seen}"
                    )));
                }
                Request::SetRules { rules, .. } => document.set_rules(rules, "api", &services.context, now)?,
                Request::Rollback { to, .. } if document.roll_back(*to, now) => {}
                Request::Rollback { to: None, .. } => return Err(Error::Conflict("there are no earlier rules".into())),
                Request::Rollback { to: Some(to), .. } => {
                    return Err(Error::NotFound(format!("the history has no version {to}")));
                }
            }
            document.api_changes += u64::from(*document != before || matches!(request, Request::Erasure));
            Ok(())
        };
        AtomicResponse::new(Box::pin(self.update(change).map(|result, _, _| result?)))
    }
}

impl Handler<Reconcile> for Control {
    type Result = AtomicResponse<Self, PortResult<()>>;

    fn handle(&mut self, Reconcile(mark): Reconcile, _: &mut Context<Self>) -> Self::Result {
        AtomicResponse::new(Box::pin(self.update(move |document| document.reconcile(mark)).map(|lost, _, _| {
            if let lost @ 1.. = lost? {
                tracing::warn!(
                    "Redis has gone back in time, and has lost the last {lost} changes made through the admin API: \
                    check the gate and the rules, and repeat any erasures"
                );
            }
            Ok(())
        })))
    }
}

impl Handler<CloseFeed> for Control {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: CloseFeed, _: &mut Context<Self>) -> Self::Result {
        let (done, closed) = oneshot::channel();
        self.stop.take().map(|stop| stop.send(done));
        Box::pin(async move { drop(closed.await) })
    }
}

impl Handler<CatchUp> for Control {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, request: CatchUp, _: &mut Context<Self>) -> Self::Result {
        let (done, caught_up) = oneshot::channel();
        let _ = self.catch_up.send((request, done));
        Box::pin(async move { drop(caught_up.await) })
    }
}
