//! Listing, explaining and repairing keys.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sluicebox_actors::pipeline::{KeyPage, PendingFilter};
use sluicebox_actors::port::{Offset, Partition};
use sluicebox_actors::view::{Explanation, Queued};

use super::query::{Flag, page_size};
use super::{Accepted, Call, Failure, Json, Outcome};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    /// Only the keys that start with this.
    prefix: Option<String>,
    /// Only the keys that have a pending record.
    pending: Option<Flag>,
    /// Only the pending keys that wait for this call.
    call: Option<String>,
    /// Only the pending keys with this cause, as in `/status`. `failed` lists the keys whose latest backfill, refresh
    /// or renewal failed.
    cause: Option<String>,
    /// The `next` of the page before.
    after: Option<String>,
    /// From 1 to 1000. Default: 100.
    limit: Option<usize>,
}

pub async fn list(call: Call<(), ListQuery>) -> Outcome<Json<KeyPage>> {
    let (pipeline, query) = (call.pipeline()?, &call.query);
    let [prefix, after] = [&query.prefix, &query.after].map(|text| text.as_deref().unwrap_or_default());
    let limit = page_size(query.limit)?;
    let filter = PendingFilter { prefix, call: query.call.as_deref(), cause: query.cause.as_deref() };
    Ok(Json(if query.pending == Some(Flag::True) || filter.call.or(filter.cause).is_some() {
        pipeline.pending_keys(filter, after, limit).await?
    } else {
        pipeline.keys(prefix, after, limit).await?
    }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyQuery {
    /// The key, with `-` in its place in the path. Browsers and proxies drop `.`, `..` and an empty key from a path.
    key: Option<String>,
}

fn key<'a>(in_path: &'a str, in_query: Option<&'a str>) -> Outcome<&'a str> {
    match in_query {
        Some(_) if in_path != "-" => Err(Failure::bad_request("with `key`, write `-` for the key in the path")),
        _ => Ok(in_query.unwrap_or(in_path)),
    }
}

pub async fn explain(call: Call<(), KeyQuery>) -> Outcome<Json<Explanation>> {
    let mut explanation = call.pipeline()?.explain_with_values(key(&call.key, call.query.key.as_deref())?).await?;
    // An API may have echoed a secret in a successful reply.
    let redactor = call.instance.config.redactor();
    for result in explanation.calls.values_mut().map(|call| &mut call.result) {
        *result = result.as_ref().and_then(|result| RawValue::from_string(redactor.redact_json(result.get())).ok());
    }
    for value in explanation.writes.iter_mut().filter_map(|write| write.stored.as_mut()?.value.as_mut()) {
        *value = redactor.redact(value);
    }
    Ok(Json(explanation))
}

pub async fn erase(call: Call<(), KeyQuery>) -> Outcome<Queued> {
    Ok(call.pipeline()?.erase(key(&call.key, call.query.key.as_deref())?).await?)
}

pub async fn refresh(call: Call<(), KeyQuery>) -> Outcome<Queued> {
    Ok(call.pipeline()?.refresh(key(&call.key, call.query.key.as_deref())?).await?)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AbandonQuery {
    /// As for `GET /keys/{key}`.
    key: Option<String>,
    /// With `offset`, the `position` that the caller saw. If the key has a later record by now, the answer is 409.
    partition: Option<Partition>,
    offset: Option<Offset>,
}

#[derive(Serialize, JsonSchema)]
pub struct Abandoned {
    ok: bool,
    /// The key's records that were seen to wait.
    records: usize,
    /// False if the key's owner has yet to end them.
    done: bool,
}

pub async fn abandon(call: Call<(), AbandonQuery>) -> Outcome<Accepted<Abandoned>> {
    let (pipeline, key) = (call.pipeline()?, key(&call.key, call.query.key.as_deref())?);
    let records = pipeline.explain(key).await.map_or(0, |explanation| explanation.unfinished);
    let queued = match (call.query.partition, call.query.offset) {
        (Some(partition), Some(offset)) => pipeline.abandon_up_to(key, partition, offset).await?,
        (None, None) => pipeline.abandon(key).await?,
        _ => return Err(Failure::bad_request("give both `partition` and `offset`, or neither")),
    };
    Ok(Accepted(Abandoned { ok: true, records, done: queued.done }))
}
