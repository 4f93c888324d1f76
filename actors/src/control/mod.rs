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
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use chrono::Utc;
use tokio::sync::{mpsc, oneshot};

use crate::blockers::one_line;
use crate::flow::gate::Gate;
use crate::pipeline::{Core, Error};
use crate::port::{self, ControlFeed, KeyName, Origin, PortResult, Store, Token, Unavailable};
use crate::rules::Rules;
use crate::rules::spec::{Invalid, RulesSpec};
use crate::ruleset::Ruleset;
use command::Command;
use document::Document;

/// How often it looks for commands that reached other instances.
const POLL: Duration = Duration::from_millis(200);

/// For Ingest. The first comes once the control feed is read to its end.
#[derive(Message, Clone)]
#[rtype(result = "()")]
pub struct Directive {
    pub gate: Gate,
    /// `None` while this instance cannot run the rules in force.
    pub ruleset: Option<Arc<Ruleset>>,
    /// Keys whose waiting record is to be made dead.
    pub abandon: Vec<KeyName>,
}

#[derive(Message)]
#[rtype(result = "Result<(), Error>")]
pub enum Request {
    SetGate(Gate),
    SetRules(Box<RulesSpec>),
    Rollback,
    Abandon(KeyName),
}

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
    core: Arc<Core>,
    ingest: Recipient<Directive>,
    has_feed: bool,
    /// Asks the feed's task to catch up.
    catch_up: mpsc::UnboundedSender<feed::Request>,
    stop: Option<oneshot::Sender<oneshot::Sender<()>>>,
    /// The document, and its version in the store. `None` until the feed has been read to its end.
    known: Option<(Token, Rc<Document>)>,
    ruleset: Option<Arc<Ruleset>>,
}

impl Actor for Control {
    type Context = Context<Self>;
}

impl Control {
    pub fn start(core: Arc<Core>, feed: Option<Box<dyn ControlFeed>>, ingest: Recipient<Directive>) -> Addr<Self> {
        Self::create(|ctx| {
            let (catch_up, requests) = mpsc::unbounded_channel();
            let (stop, stopped) = oneshot::channel();
            let has_feed = feed.is_some();
            actix::spawn(feed::listen(feed, requests, stopped, ctx.address(), core.blockers.clone()));
            ctx.notify_later(Poll, POLL);
            Self { core, ingest, has_feed, catch_up, stop: Some(stop), known: None, ruleset: None }
        })
    }

    /// Stores what `change` makes of the latest document, and adopts the result.
    fn update<T, F>(&self, change: F) -> impl ActorFuture<Self, Output = PortResult<T>> + use<T, F>
    where
        F: Fn(&mut Document) -> T + 'static,
    {
        let (core, known) = (self.core.clone(), self.known.clone());
        let swap = async move {
            let is_first = known.is_none();
            let change = |document: &mut Document| {
                if is_first {
                    document.load_file(&core.settings.rules, Utc::now());
                }
                change(document)
            };
            swap(&*core.store, known.unwrap_or_default(), change).await
        };
        swap.into_actor(self).map(|swapped, control, _| {
            let (token, document, result) = swapped?;
            control.adopt(token, document);
            Ok(result)
        })
    }

    fn adopt(&mut self, token: Token, document: Rc<Document>) {
        let before = self.known.replace((token, document.clone())).map(|(_, before)| before);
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
        if let Some(live) =
            document.history.first().filter(|live| before.as_ref().is_none_or(|b| b.history.first() != Some(live)))
        {
            let compiled = Rules::compile(&live.rules, &self.core.setting);
            let complaint = compiled
                .as_ref()
                .err()
                .map(|invalid| format!("this instance cannot run version {}: {invalid}", live.version));
            self.core.blockers.update("rules", complaint);
            let ruleset = |rules| {
                Arc::new(Ruleset::new(rules, &self.core.setting.endpoints, self.ruleset.as_deref(), &self.core.metrics))
            };
            self.ruleset = compiled.ok().map(ruleset);
            tracing::info!("rules version {} is in force (from: {})", live.version, live.from);
        }
        {
            let mut snapshot = self.core.snapshot.lock();
            (snapshot.status.gate, snapshot.status.gate_reason, snapshot.status.rules_version) =
                (gate, reason, document.rules_version());
            (snapshot.history, snapshot.ruleset) = (document.history.clone(), self.ruleset.clone());
        }
        let is_news = |revision: u64| before.as_ref().is_some_and(|before| revision >= before.revision);
        let abandon = document.abandoned.iter().filter(|(revision, _)| is_news(*revision)).map(|(_, key)| key.clone());
        self.ingest.do_send(Directive { gate, ruleset: self.ruleset.clone(), abandon: abandon.collect() });
    }
}

async fn swap<T>(
    store: &dyn Store,
    known: (Token, Rc<Document>),
    change: impl Fn(&mut Document) -> T,
) -> PortResult<(Token, Rc<Document>, T)> {
    loop {
        let (token, text) = store.control(known.0).await?;
        let unreadable = |error| Unavailable(format!("the control document in Redis is unreadable: {error}"));
        let stored = match text {
            Some(text) => Rc::new(serde_json::from_str::<Document>(&text).map_err(unreadable)?),
            None if token == known.0 => known.1.clone(),
            None => Rc::default(),
        };
        // A store that lost its tail gets back what this instance remembers: a pause must not undo itself.
        let mut document = Document::clone(if stored.revision < known.1.revision { &known.1 } else { &stored });
        let result = change(&mut document);
        if document == *stored {
            return Ok((token, stored, result));
        }
        document.revision += 1;
        let version = Token::fresh();
        if store.swap_control(token, version, &serde_json::to_string(&document).map_err(unreadable)?).await? {
            return Ok((version, Rc::new(document), result));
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
            control.core.blockers.update("redis control", result.err().map(|error| error.0));
            ctx.notify_later(Poll, POLL);
        }));
    }
}

impl Handler<Heard> for Control {
    type Result = AtomicResponse<Self, PortResult<()>>;

    fn handle(&mut self, Heard(messages): Heard, _: &mut Context<Self>) -> Self::Result {
        let core = self.core.clone();
        let hear_all = move |document: &mut Document| {
            let mut complaints = Vec::new();
            for (origin, payload) in &messages {
                if !document.has_heard(origin) {
                    let mut command = Command::parse(payload);
                    if let Some(Err(invalid)) = command.rules.as_ref().map(|rules| Rules::compile(rules, &core.setting))
                    {
                        command = Command::invalid(format!("its rules are invalid ({invalid})"));
                    }
                    document.hear(*origin, &command, Utc::now());
                    complaints.push((origin.offset, command.complaint));
                }
            }
            complaints
        };
        AtomicResponse::new(Box::pin(self.update(hear_all).map(|complaints, control, _| {
            let metrics = &control.core.metrics;
            for (offset, complaint) in complaints? {
                if complaint.is_some() { &metrics.control_invalid } else { &metrics.control_applied }.inc();
                complaint.inspect(|complaint| tracing::warn!("control message {offset}: {}", one_line(complaint)));
            }
            Ok(())
        })))
    }
}

impl Handler<Request> for Control {
    type Result = AtomicResponse<Self, Result<(), Error>>;

    fn handle(&mut self, request: Request, _: &mut Context<Self>) -> Self::Result {
        let refusal = match &request {
            _ if self.known.is_none() => Some(Error::Unavailable("still starting: see `blocked` in /status".into())),
            Request::SetGate(Gate::Waiting) => {
                Some(Invalid::new(&["state"], "must be ENABLED, PAUSED or DISABLED").into())
            }
            Request::SetRules(rules) => Rules::compile(rules, &self.core.setting).err().map(Error::from),
            _ => None,
        };
        if let Some(refusal) = refusal {
            return AtomicResponse::new(Box::pin(fut::ready(Err(refusal))));
        }
        let change = move |document: &mut Document| {
            match &request {
                Request::SetGate(gate) => document.set_gate(*gate, "set through the admin API".into()),
                Request::SetRules(rules) => document.set_rules(RulesSpec::clone(rules), "api", Utc::now()),
                Request::Abandon(key) => document.abandon(key.clone()),
                Request::Rollback if document.roll_back(Utc::now()) => {}
                Request::Rollback => return Err(Error::Conflict("there are no earlier rules".into())),
            }
            Ok(())
        };
        AtomicResponse::new(Box::pin(self.update(change).map(|result, _, _| result?)))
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
