//! One call of the commit script. In the rare cases that it cannot go ahead, the call is mended here and sent again,
//! which keeps the script's usual path short.

use std::collections::{BTreeSet, HashSet};

use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};
use sluicebox_actors::port::{DataType, PortResult, Rejection, Write};

use super::plan::Call;
use super::{Commit, Part, Stage};
use crate::connector::redis::layout::check_format;
use crate::connector::redis::script::COMMIT;

pub(super) enum Outcome {
    /// With the number of dead letters, if the call has their stream.
    Applied(u64),
    /// The fences hold the transaction's epoch.
    AppliedBefore(u64),
    Fenced,
    Rejected(Vec<(usize, Rejection)>),
}

impl<'a> Commit<'a> {
    pub(super) async fn call(self, stage: Stage, parts: Vec<Part<'a>>) -> PortResult<Outcome> {
        let mut call = Call { commit: self, stage, parts, forbidden: HashSet::new(), in_bulk: true };
        let mut rejected = Vec::new();
        loop {
            // Once one commit is rejected, the others are only checked.
            call.commit.applies &= rejected.is_empty();
            let (outcome, detail): (String, Value) = match self.link.try_eval(&COMMIT, &call.encode()).await {
                Ok(reply) => reply,
                Err(fault) if fault.is("NOPERM") && call.forbidden.is_empty() => {
                    call.forbidden = self.forbidden_names(&call.parts).await?;
                    if call.forbidden.is_empty() {
                        return Err(self.link.unavailable(fault));
                    }
                    rejected.extend(call.parts.iter().filter_map(|part| forbidden_write(part, &call.forbidden)));
                    continue;
                }
                Err(fault) => return Err(self.link.unavailable(fault)),
            };
            match outcome.as_str() {
                "applied" if rejected.is_empty() => return Ok(Outcome::Applied(self.parse(detail)?)),
                "applied" => return Ok(Outcome::Rejected(rejected)),
                "applied before" => return Ok(Outcome::AppliedBefore(self.parse(detail)?)),
                "fenced" => return Ok(Outcome::Fenced),
                "not plain" => call.in_bulk = false,
                "versions" => {
                    let (applied, conflicts): (Vec<usize>, Vec<usize>) = self.parse(detail)?;
                    let heads: Vec<_> = call.parts.iter().filter(|part| part.state.is_some()).collect();
                    let commit = |number: &usize| heads[number - 1].commit;
                    let settled: BTreeSet<_> = applied.iter().chain(&conflicts).map(commit).collect();
                    rejected.retain(|(commit, _)| !settled.contains(commit));
                    rejected.extend(conflicts.iter().map(|number| (commit(number), Rejection::Conflict)));
                    call.parts.retain(|part| !settled.contains(&part.commit));
                    call.commit.applies = self.applies;
                }
                "refused" => {
                    for (commit, write, why, detail) in self.parse::<Vec<(usize, usize, String, String)>>(detail)? {
                        let reason = reason(&self.transaction.keys[commit].writes[write], &why, &detail);
                        rejected.push((commit, Rejection::Refused { write, reason }));
                    }
                    return Ok(Outcome::Rejected(rejected));
                }
                _ => {
                    let stored: String = self.parse(detail)?;
                    return Err(self.link.unavailable(check_format(Some(&stored)).err().unwrap_or(outcome)));
                }
            }
        }
    }

    fn parse<T: FromRedisValue>(&self, detail: Value) -> PortResult<T> {
        T::from_redis_value(detail).map_err(|error| self.link.unavailable(format!("unexpected reply: {error}")))
    }

    /// The names of these parts' writes that the ACL keeps from scripts. Redis refuses a whole script for one such.
    /// A user who may not even use the pipeline's own keys has none, since no record is to blame.
    async fn forbidden_names(&self, parts: &[Part<'a>]) -> PortResult<HashSet<&'a str>> {
        let is_forbidden = async |name: &str| match self
            .link
            .try_query::<()>(redis::cmd("EVAL").arg("return 0").arg(1).arg(name))
            .await
        {
            Err(fault) if fault.is("NOPERM") => Ok(true),
            reply => reply.map(|()| false).map_err(|fault| self.link.unavailable(fault)),
        };
        if is_forbidden(&self.layout.checkpoint).await? {
            return Ok(HashSet::new());
        }
        let mut names = BTreeSet::new();
        for write in parts.iter().flat_map(|part| part.writes) {
            if write.target.kind != DataType::Publish {
                names.insert(write.target.name.as_str());
            }
        }
        let mut questions = Vec::new();
        for name in &names {
            questions.push(is_forbidden(name));
        }
        let answers = try_join_all(questions).await?;
        Ok(names.into_iter().zip(answers).filter_map(|(name, is_forbidden)| is_forbidden.then_some(name)).collect())
    }
}

fn forbidden_write(part: &Part, forbidden: &HashSet<&str>) -> Option<(usize, Rejection)> {
    let is_refused = |write: &Write| {
        write.is_required() && write.target.kind != DataType::Publish && forbidden.contains(write.target.name.as_str())
    };
    let at = part.writes.iter().position(is_refused)?;
    let reason = format!("NOPERM: the Redis user may not read and write `{}`", part.writes[at].target.name);
    Some((part.commit, Rejection::Refused { write: part.first + at, reason }))
}

/// Words for a refusal by `lua/commit/writes.lua`.
fn reason(write: &Write, why: &str, detail: &str) -> String {
    let (name, kind) = (&write.target.name, write.target.kind);
    match (why, detail) {
        ("type", "vectorset") => format!("WRONGTYPE: `{name}` holds a vset, not a {kind}"),
        ("type", held) => format!("WRONGTYPE: `{name}` holds a {held}, not a {kind}"),
        ("dimension", "-1") => format!("`{name}` is a vector set that was not made with NOQUANT and the default M"),
        ("dimension", held) => {
            format!("`{name}` holds vectors of {held} numbers, not {}", super::writes::dimension(write))
        }
        ("forbidden", command) => format!("NOPERM: the Redis user may not run {command} on `{name}`"),
        ("unsupported", error) => format!("`{name}` is a vset, which needs Redis 8 and its commands: {error}"),
        (_, error) => format!("Redis refuses the write to `{name}`: {error}"),
    }
}
