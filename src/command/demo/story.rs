//! The demo's script. It only sends messages: whatever it shows is read back from the pipeline and its store.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use sluicebox_actors::flow::gate::Gate;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::pipeline::Pipeline;
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::view::{Role, Status};
use tokio::time::{sleep, timeout};

use super::api::Outage;
use super::{CONTROL, DATA, Producer};
use crate::command::process::say;
use crate::command::table::counts;
use crate::rehearsal::Tap;
use crate::watch::{finished, outcomes_since, until};

const PATIENCE: Duration = Duration::from_secs(120);
/// Long enough for a record to have been read, were the gate open.
const A_WHILE: Duration = Duration::from_millis(500);
const COLOR: &str = "red";

pub struct Story<'a> {
    pub pipeline: &'a Pipeline,
    pub producer: &'a Producer,
    pub store: MemoryStore,
    pub printed: Tap,
    pub outage: Outage,
}

impl Story<'_> {
    pub async fn tell(&self) -> Result<()> {
        say("config/colors.toml keeps each color's square and primality fresh, through two API calls.")?;
        say("This is the real pipeline, on a built-in Kafka and API, with memory in place of Redis.\n")?;

        let before = self.wait(|status| status.role == Role::Active).await?;
        say(format!("The gate is {}: no control message was ever seen.", before.gate))?;
        let first = self.send(3).await?;
        sleep(A_WHILE).await;
        say(format!("Sent {first}. Records processed: {}.\n", finished(&self.pipeline.status())))?;

        self.set_gate(Gate::Enabled).await?;
        self.show(&first, &before).await?;
        for value in [7, 7, 4] {
            self.play(value).await?;
        }
        self.set_gate(Gate::Disabled).await?;
        self.play(5).await?;
        self.set_gate(Gate::Enabled).await?;
        self.play(6).await?;

        let status = self.pipeline.status();
        say(format!("{} records needed {} calls.\n", finished(&status), answered(&status)))?;
        self.coalesce_a_burst().await?;
        self.survive_an_outage().await
    }

    async fn coalesce_a_burst(&self) -> Result<()> {
        let was = self.pipeline.status().coalescing.context("the rules are not in force")?;
        let rules = RulesSpec { coalesce: Some(true), ..self.pipeline.rules().rules };
        let version = self.pipeline.set_rules(rules).await?.version;
        let before = self.wait(|status| status.rules_version == version).await?;
        say(format!("Coalescing was {was}. Set `coalesce = true`, with no restart.\n"))?;
        let sent = self.send_burst(11..=60).await?;
        self.show_burst(&before, sent).await
    }

    async fn survive_an_outage(&self) -> Result<()> {
        let before = self.pipeline.status();
        self.outage.set(true);
        say("The API is down.\n")?;
        let sent = self.send_burst(61..=97).await?;
        let waiting = self.wait(|status| status.pending.keys > 0 && status.in_flight == 0).await?;
        say(format!("    pending  {} key, in the store: the stream goes on", waiting.pending.keys))?;
        say(format!("    stored   {}\n", self.stored()))?;
        self.outage.set(false);
        say("The API is back, and no new record is sent.\n")?;
        self.show_burst(&before, sent).await
    }

    /// Returns how many records it has sent.
    async fn send_burst(&self, values: RangeInclusive<i32>) -> Result<u64> {
        let count = values.clone().count() as u64;
        say(format!("  {count} changes of {COLOR} at once, from {} to {}", values.start(), values.end()))?;
        self.producer.send_all(values.map(|value| (COLOR.into(), value.into()))).await?;
        Ok(count)
    }

    async fn show_burst(&self, before: &Status, sent: u64) -> Result<()> {
        let after = self.wait(|status| finished(status) >= finished(before) + sent && status.in_flight == 0).await?;
        let ended = after.records.iter().map(|(outcome, count)| (outcome, count - before.records[outcome]));
        say(format!("    records  {}", counts(ended)))?;
        say(format!("    answers  {}, in place of {}", answered(&after) - answered(before), 2 * sent))?;
        Ok(say(format!("    stored   {}\n", self.stored()))?)
    }

    fn stored(&self) -> String {
        let values = self.store.values().into_iter();
        list(values.map(|(target, value)| format!("{} = {}", target.name, String::from_utf8_lossy(&value))), "nothing")
    }

    async fn set_gate(&self, gate: Gate) -> Result<()> {
        self.producer.send(CONTROL, "", gate.as_str()).await?;
        let status = self.wait(|status| status.gate == gate).await?;
        Ok(say(format!("Sent {gate} to the control topic. The gate is {}.\n", status.gate))?)
    }

    async fn send(&self, value: i32) -> Result<String> {
        let record = json!({"color": COLOR, "value": value}).to_string();
        self.producer.send(DATA, COLOR, &record).await?;
        Ok(record)
    }

    async fn play(&self, value: i32) -> Result<()> {
        let before = self.pipeline.status();
        self.show(&self.send(value).await?, &before).await
    }

    async fn show(&self, record: &str, before: &Status) -> Result<()> {
        let after = self.wait(|status| finished(status) > finished(before) && status.in_flight == 0).await?;
        let explanation = self.pipeline.explain(COLOR).await?;
        let was_made = |name: &str| after.calls[name].made > before.calls.get(name).map_or(0, |call| call.made);
        let calls = explanation.calls.iter().filter(|(name, _)| was_made(name));
        let calls = calls.map(|(name, call)| format!("{name} ({})", call.reason));

        say(format!("  {record}"))?;
        say(format!("    outcome  {}", outcomes_since(before, &after).join(", ")))?;
        say(format!("    calls    {}", list(calls, "none")))?;
        say(format!("    stored   {}", self.stored()))?;
        Ok(say(format!("    printed  {}\n", list(self.printed.take().into_iter(), "nothing")))?)
    }

    async fn wait(&self, holds: impl Fn(&Status) -> bool) -> Result<Status> {
        timeout(PATIENCE, until(self.pipeline, holds)).await.context("the demo's pipeline is stuck")
    }
}

/// The calls that the API has answered.
fn answered(status: &Status) -> u64 {
    status.calls.values().map(|call| call.made - call.failed).sum()
}

fn list(items: impl Iterator<Item = String>, when_empty: &str) -> String {
    items.reduce(|all, item| format!("{all}, {item}")).unwrap_or_else(|| when_empty.into())
}
