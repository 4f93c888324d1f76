//! Listing, counting, redriving and discarding dead letters.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluicebox_actors::pipeline::{Selection, letter_order};
use sluicebox_actors::view::{Causes, DeadLetterPage, Redriven};

use super::query::{Flag, page_size};
use super::{Call, Failure, Json, Outcome};
use crate::admin::route::Progress;

const QUICK: Duration = Duration::from_millis(300);

/// The conditions that a letter must meet, in the parameters or in the body.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Any part of the letter's cause.
    cause: Option<String>,
    /// Its whole cause.
    exact_cause: Option<String>,
    key: Option<String>,
    /// The id of the newest letter that is meant, such as the `newest` of a page.
    until: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Page {
    /// The `next` of the page before.
    after: Option<String>,
    /// How many letters to pass over.
    skip: Option<usize>,
    /// From 1 to 1000. Default: 100.
    limit: Option<usize>,
    /// Any part of the letter's cause.
    cause: Option<String>,
    /// Its whole cause.
    exact_cause: Option<String>,
    key: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Letters {
    /// Ids from `GET /dead-letters`.
    ids: Option<Vec<String>>,
    /// As the parameters of the same names.
    cause: Option<String>,
    key: Option<String>,
}

impl Filter {
    fn into_selection(self) -> Outcome<Selection> {
        check_id("until", self.until.as_deref())?;
        let is_exact = self.exact_cause.is_some();
        let cause = only_one("cause", self.cause, self.exact_cause)?;
        Ok(Selection { ids: None, cause, is_exact, key: self.key, until: self.until })
    }
}

fn only_one(name: &str, first: Option<String>, second: Option<String>) -> Outcome<Option<String>> {
    match (first, second) {
        (Some(_), Some(_)) => Err(Failure::bad_request(format!("give only one `{name}`"))),
        (first, second) => Ok(first.or(second)),
    }
}

fn check_id(name: &str, id: Option<&str>) -> Outcome<()> {
    match id.map(letter_order) {
        Some(None) => {
            Err(Failure::bad_request(format!("`{name}` must be a dead letter's id, such as the `next` of a page")))
        }
        _ => Ok(()),
    }
}

type Selected = Call<Option<Json<Letters>>, Filter>;

/// Takes it out of the call. A slip must not turn a narrow request into one for all letters.
fn selection(call: &mut Selected) -> Outcome<Selection> {
    let (mut filter, mut ids) = (std::mem::take(&mut call.query), None);
    if let Some(Json(letters)) = call.body.take() {
        if letters.ids.is_none() && letters.cause.is_none() && letters.key.is_none() {
            return Err(Failure::invalid("`ids` is missing: give `ids`, `cause` or `key`, or no body for all"));
        }
        filter.cause = only_one("cause", filter.cause, letters.cause)?;
        filter.key = only_one("key", filter.key, letters.key)?;
        ids = letters.ids;
    }
    if filter.cause.as_deref() == Some("") {
        return Err(Failure::invalid("`cause` is empty, and so would match every letter"));
    }
    Ok(Selection { ids, ..filter.into_selection()? })
}

pub async fn list(call: Call<(), Page>) -> Outcome<Json<DeadLetterPage>> {
    let Page { after, skip, limit, cause, exact_cause, key } = &call.query;
    let (after, limit) = (after.as_deref().filter(|after| !after.is_empty()), page_size(*limit)?);
    check_id("after", after)?;
    let filter = Filter { cause: cause.clone(), exact_cause: exact_cause.clone(), key: key.clone(), until: None };
    Ok(Json(call.pipeline()?.find_dead_letters(&filter.into_selection()?, after, skip.unwrap_or(0), limit).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CausesQuery {
    /// Answers promptly, with what has been counted so far. Ask again until the reply `is_complete`.
    quick: Option<Flag>,
}

pub async fn causes(call: Call<(), CausesQuery>) -> Outcome<Json<Causes>> {
    let patience = (call.query.quick == Some(Flag::True)).then_some(QUICK);
    Ok(Json(call.pipeline()?.dead_letter_causes(patience).await?))
}

#[derive(Serialize, JsonSchema)]
pub struct Discarded {
    count: u64,
}

pub async fn discard(mut call: Selected) -> Outcome<Json<Discarded>> {
    let selection = selection(&mut call)?;
    Ok(Json(Discarded { count: call.pipeline()?.discard_selected(&selection).await? }))
}

pub async fn redrive(mut call: Selected) -> Outcome<Progress<Redriven>> {
    let selection = selection(&mut call)?;
    let redriven = call.pipeline()?.redrive_selected(&selection).await?;
    Ok(Progress { is_done: redriven.queued.done, reply: redriven })
}
