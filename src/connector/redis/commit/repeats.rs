//! A transaction that only stores unchanged records, without the script.
//!
//! Among many keys nearly every record is its key's newest, and so is written. Passing a head through Lua costs Redis
//! several times what `MSET` does, so here `WATCH` guards the fences instead.

use redis::{Cmd, cmd, pipe};
use sluicebox_actors::port::{Expected, KeyCommit, PortResult, StateSwap};

use super::Commit;
use crate::connector::redis::fault::Fault;
use crate::connector::redis::layout::{FORMAT, StatePart, fence_field, push_joined, token_text};

/// Fewer are not worth the second round trip.
const MIN_KEYS: usize = 64;

fn is_only_a_head(commit: &KeyCommit) -> bool {
    let Some(StateSwap {
        expected: Expected::Since(_),
        head: Some(_),
        body: None,
        queue,
        ttl: None,
        erasure: None,
        ..
    }) = &commit.state
    else {
        return false;
    };
    queue.is_empty()
        && commit.writes.is_empty()
        && commit.index.is_empty()
        && commit.letters.is_empty()
        && commit.repaired.is_empty()
}

impl Commit<'_> {
    /// False if the transaction is of another kind or has not landed, which leaves it to the script to say why.
    pub(super) async fn store_repeats(self) -> PortResult<bool> {
        let transaction = self.transaction;
        let fits = self.applies
            && transaction.owns_every_key
            && !self.link.is_sharded()
            && transaction.keys.len() >= MIN_KEYS
            && transaction.keys.iter().all(is_only_a_head)
            && transaction.fences.iter().all(|fence| fence.position.is_none());
        match if fits { self.watch_and_store().await } else { Ok(false) } {
            Err(fault) if fault.needs_reconnect() => Err(self.link.unavailable(fault)),
            stored => Ok(stored.unwrap_or(false)),
        }
    }

    async fn watch_and_store(self) -> Result<bool, Fault> {
        let Self { link, layout, transaction, .. } = self;
        let fields: Vec<_> = transaction.fences.iter().map(|fence| fence_field(fence.partition)).collect();
        let mut look = pipe();
        // The empty transaction ends any earlier `WATCH`, and fails early if the ACL forbids `MULTI`.
        // Nothing else may use `MULTI` on this shared connection: its `EXEC` would end our `WATCH`.
        look.cmd("MULTI").ignore().cmd("EXEC").ignore().cmd("WATCH").arg(&layout.checkpoint).ignore();
        look.cmd("HMGET").arg(&layout.checkpoint).arg("format").arg(&fields);
        let (held,): (Vec<Option<String>>,) = link.pipeline(&look, 0).await?;
        let fences = transaction.fences.iter().map(|fence| fence.expected.map(|epoch| token_text(epoch.0)));
        if !held.into_iter().eq([Some(FORMAT.into())].into_iter().chain(fences)) {
            return Ok(false);
        }

        let bytes = transaction.keys.iter().map(KeyCommit::size_bytes).sum();
        let mut heads = Cmd::with_capacity(2 * transaction.keys.len() + 1, bytes + 64 * transaction.keys.len());
        heads.arg("MSET");
        for state in transaction.keys.iter().filter_map(|commit| commit.state.as_ref()) {
            layout.push_state(&mut heads, StatePart::Head, &state.key);
            push_joined(&mut heads, [&state.version.0.to_be_bytes(), state.head.as_deref().unwrap_or_default()]);
        }
        let (mut fences, epoch) = (cmd("HSET"), token_text(transaction.epoch.0));
        fences.arg(&layout.checkpoint).arg(Vec::from_iter(fields.iter().map(|field| (field, &epoch))));
        let mut store = pipe();
        store.atomic().add_command(heads).ignore().add_command(fences).ignore();
        Ok(link.pipeline::<Option<()>>(&store, bytes).await?.is_some())
    }
}
