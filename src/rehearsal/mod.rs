//! The real pipeline between stand-ins: records from a script, answers from a function, and memory in place of Redis.
//! `test`, `preview` and a dry run of new rules are built on this, so none of them decides anything by itself.

pub mod cases;
pub mod dry_run;
pub mod preview;
mod recent;
mod stand_ins;
mod time;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::pipeline::{Pipeline, Ports};
use sluicebox_actors::port::{Sink, Source};
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::settings::{Endpoint, Settings};
use sluicebox_actors::view::Role;

pub use self::recent::recent;
use self::stand_ins::Answerer;
pub use self::stand_ins::Tap;
use crate::watch::{stalled, until};

/// Stand-ins answer at once, so a pipeline that is blocked for this long stays so.
const STUCK_AFTER: Duration = Duration::from_secs(2);

struct Rehearsal {
    pipeline: Pipeline,
    store: MemoryStore,
    /// How many records died of each cause, the first few causes only.
    deaths: Rc<RefCell<Vec<(String, u64)>>>,
}

impl Rehearsal {
    const MAX_CAUSES: usize = 10;

    fn start(
        mut settings: Settings,
        source: Arc<dyn Source>,
        answerer: Answerer,
        sinks: Vec<Box<dyn Sink>>,
    ) -> Result<Self, Invalid> {
        // An endpoint for each call tells the stand-in which call it answers, and has no limit, token or certificate.
        let real = std::mem::take(&mut settings.endpoints);
        for (name, call) in &mut settings.rules.calls {
            let mut endpoint = Endpoint::at("http://stand-in.invalid");
            if let Some(real) = real.get(&call.endpoint) {
                (endpoint.attempts, endpoint.retry_for) = (real.attempts, real.retry_for);
            }
            call.endpoint.clone_from(name);
            call.batch.iter_mut().for_each(|batch| batch.wait = Duration::from_millis(1));
            settings.endpoints.insert(name.clone(), endpoint);
        }
        settings.single = false;
        settings.limits.threads = Some(0);
        settings.limits.max_dead_letters = u64::MAX;
        settings.limits.shutdown = Duration::from_millis(10);

        let (store, deaths) = (MemoryStore::default(), Rc::new(RefCell::new(Vec::<(String, u64)>::new())));
        let tally = deaths.clone();
        let ports = Ports {
            source,
            control: None,
            store: Arc::new(store.clone()),
            sinks,
            api: Some(stand_ins::api(answerer)),
            blockers: Blockers::default(),
            on_dead: Some(Box::new(move |letter| {
                let mut tally = tally.borrow_mut();
                match tally.iter().position(|(cause, _)| *cause == letter.cause) {
                    Some(known) => tally[known].1 += 1,
                    None if tally.len() < Self::MAX_CAUSES => tally.push((letter.cause.clone(), 1)),
                    None => {}
                }
            })),
        };
        Ok(Self { pipeline: Pipeline::start(settings, ports)?, store, deaths })
    }

    async fn started(&self) {
        until(&self.pipeline, |status| status.role == Role::Active).await;
    }

    /// `Err` names what holds the records back.
    async fn unless_stuck<T>(&self, work: impl Future<Output = T>) -> Result<T, String> {
        // On a busy machine a record is slow with nothing in its way.
        let status = || {
            let mut status = self.pipeline.status();
            status.blocked.retain(|blocker| blocker.subject != "oldest record");
            status
        };
        tokio::select! {
            done = work => Ok(done),
            cause = stalled(STUCK_AFTER, status) => Err(cause),
        }
    }
}
