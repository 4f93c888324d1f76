//! The switch from stored format 1, which an instance goes through before it starts.
//!
//! An idle instance of format 1 writes nothing, so it is made to show itself. It reads the control document five
//! times a second, and writes it again if its `revision` is below the one that it knows. So the revision is lowered
//! by one, with nothing else changed; if that stands for a while, no such instance is at work. Lowering it further
//! could let an instance that has missed a command undo it. The hash's idle time would not do: Redis does not keep it
//! under an LFU policy, nor during a snapshot.

use std::time::Duration;

use redis::cmd;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{InstanceId, PortResult, Version};
use tokio::time::sleep;

use super::RedisStore;
use super::layout::{FORMAT, OLD_FORMAT, check_format, token_text};
use super::script::SET_IF;

/// The blocker's subject while an instance waits for the switch, or for the upgrade after it. It is then a standby.
pub const STANDING_BY: &str = "stored format";

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How many looks in a row must find the lowered revision.
const QUIET_LOOKS: u32 = 6;
const UPGRADE_LEASE: Duration = Duration::from_secs(6);

/// The control hash.
struct Control {
    format: Option<String>,
    /// Empty if there is no document.
    version: String,
    document: Option<String>,
    /// The version whose revision is one too low.
    lowered: Option<String>,
}

impl Control {
    fn is_lowered(&self) -> bool {
        self.lowered.as_ref() == Some(&self.version)
    }

    /// The fields that store the document anew, with its revision changed by `step`. None if it has no revision.
    fn revised(&self, step: i64) -> Vec<(&'static str, String)> {
        let revised = || {
            let mut document: serde_json::Value = serde_json::from_str(self.document.as_ref()?).ok()?;
            let revision = document.get_mut("revision")?;
            *revision = revision.as_u64()?.checked_add_signed(step)?.into();
            Some(vec![("version", token_text(Version::fresh().0)), ("document", document.to_string())])
        };
        revised().unwrap_or_default()
    }
}

impl RedisStore {
    /// Returns once the pipeline's data is in format 2, at once if it is new or was upgraded before.
    ///
    /// It waits while an instance of format 1 is at work, then switches the format, which stops any such instance
    /// from writing. Then one instance runs `upgrade` while the others wait. That must be safe to repeat.
    pub async fn switch_format<F>(&self, blockers: &Blockers, mut upgrade: impl FnMut() -> F)
    where
        F: Future<Output = PortResult<()>>,
    {
        let (mut quiet_version, mut quiet_looks) = (None, 0);
        loop {
            let may_switch = quiet_version.as_deref().filter(|_| quiet_looks >= QUIET_LOOKS);
            let Some(version) = blockers.persist("redis", || self.look(may_switch)).await else { break };
            quiet_looks = if quiet_version.as_ref() == Some(&version) { quiet_looks + 1 } else { 0 };
            quiet_version = Some(version);
            let cause = "standing by until every instance of the earlier release has stopped; then the data is \
                         switched from format 1 to format 2, for good";
            blockers.set(STANDING_BY, cause);
            sleep(LOOK_EVERY).await;
        }

        let holder = InstanceId::fresh();
        let hold = |ttl| blockers.persist("redis", move || self.hold(&self.layout.upgrade_lease, holder, ttl));
        while blockers.persist("redis", || self.awaits_upgrade()).await {
            if !hold(UPGRADE_LEASE).await {
                blockers.set(STANDING_BY, "standing by while another instance upgrades the keys to format 2");
                sleep(LOOK_EVERY).await;
                continue;
            }
            blockers.set(STANDING_BY, "upgrading the keys to format 2, which makes no calls");
            let keep_lease = async {
                while hold(UPGRADE_LEASE).await {
                    sleep(LOOK_EVERY).await;
                }
            };
            let upgraded = tokio::select! {
                upgraded = upgrade() => upgraded,
                () = keep_lease => continue,
            };
            blockers.update("upgrade", upgraded.as_ref().err().map(ToString::to_string));
            if upgraded.is_err() {
                sleep(LOOK_EVERY).await;
                continue;
            }
            blockers.persist("redis", || self.finish_upgrade()).await;
            hold(Duration::ZERO).await;
            tracing::info!("the stored data is upgraded to format 2");
        }
        blockers.clear("upgrade");
        blockers.clear(STANDING_BY);
    }

    /// One step of the wait. Returns the control document's version to watch, or `None` once no format 1 is left.
    /// It switches if that version is still `quiet_version`.
    async fn look(&self, quiet_version: Option<&str>) -> PortResult<Option<String>> {
        let (link, layout) = (self.links.get().await?, &self.layout);
        let fields = ["format", "version", "document", "lowered"];
        let (format, version, document, lowered): (_, Option<String>, _, _) =
            link.query(cmd("HMGET").arg(&layout.control).arg(&fields)).await?;
        let control = Control { format, version: version.unwrap_or_default(), document, lowered };
        let checkpoint: Option<String> = link.query(cmd("HGET").arg(&layout.checkpoint).arg("format")).await?;
        let formats = [control.format.as_deref(), checkpoint.as_deref()];
        formats.into_iter().try_for_each(check_format).map_err(|cause| link.unavailable(cause))?;
        if !formats.contains(&Some(OLD_FORMAT)) {
            return Ok(None);
        }
        let set_if = async |hash: &str, field: &str, held: &str, fields: &[(&str, String)]| {
            link.eval::<bool>(&SET_IF, SET_IF.on(hash).arg(field).arg(held).arg(fields)).await
        };

        if control.format.as_deref() != Some(FORMAT) {
            if quiet_version != Some(&control.version) {
                let mut fields = if control.is_lowered() { Vec::new() } else { control.revised(-1) };
                let Some((_, version)) = fields.first().cloned() else { return Ok(Some(control.version)) };
                fields.push(("lowered", version.clone()));
                set_if(&layout.control, "version", &control.version, &fields).await?;
                return Ok(Some(version));
            }
            let mut fields = if control.is_lowered() { control.revised(1) } else { Vec::new() };
            fields.push(("format", FORMAT.into()));
            if !set_if(&layout.control, "version", &control.version, &fields).await? {
                return Ok(Some(String::new()));
            }
            link.query::<()>(cmd("HDEL").arg(&layout.control).arg("lowered")).await?;
            tracing::info!("no instance of the earlier release is at work: switching to stored format 2");
        }
        // The two hashes may lie on different servers. After a crash between them, the next start goes on from here.
        let fields = [("format", FORMAT.into()), ("upgrade", "pending".into())];
        for held in ["", OLD_FORMAT] {
            set_if(&layout.checkpoint, "format", held, &fields).await?;
        }
        Ok(None)
    }

    async fn awaits_upgrade(&self) -> PortResult<bool> {
        self.links.get().await?.query(cmd("HEXISTS").arg(&self.layout.checkpoint).arg("upgrade")).await
    }

    async fn finish_upgrade(&self) -> PortResult<()> {
        self.links.get().await?.query(cmd("HDEL").arg(&self.layout.checkpoint).arg("upgrade")).await
    }
}
