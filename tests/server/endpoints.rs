//! What an endpoint's settings send, and the forms of OAuth2.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::support::api::{Answer, Api, Call};
use crate::support::sluicebox::{ADMIN, Launch, Sluicebox};
use crate::support::{eventually, eventually_eq};

/// A pipeline from standard input to standard output, with one call that posts the record to `/ID`.
pub(super) fn pipeline(url: &str, endpoint: &str) -> String {
    format!(
        "name = 'job'\nsource = {{ type = 'file', path = '-', key = 'record.id' }}\nsinks = [{{ type = 'stdout' }}]\n\
         [rules.calls.reply]\nendpoint = 'api'\npath = '/{{{{record.id}}}}'\nbody = 'record'\n\
         {ADMIN}[endpoints.api]\nurl = '{url}'\n{endpoint}"
    )
}

pub(super) fn connect(config: &str) -> Launch {
    Launch::new(&["check", "--connect", "pipeline.toml"]).file("pipeline.toml", config)
}

/// Sends a record, and waits for the result of its call.
#[track_caller]
pub(super) fn reply_to(sluicebox: &Sluicebox, id: u32) -> Value {
    sluicebox.feed(&json!({"id": id, "text": "salt & pepper"}).to_string());
    let row = || sluicebox.printed().into_iter().find(|row| row["id"] == id);
    crate::support::wait_for("the record is printed", row)["reply"].clone()
}

fn echo(call: &Call) -> Answer {
    Answer::text(&call.text)
}

#[test]
fn a_map_under_a_forms_content_type_is_sent_as_a_form() {
    let api = Api::start(echo);
    let sluicebox = Sluicebox::run(&pipeline(&api.url, "headers.Content-Type = 'application/x-www-form-urlencoded'"));
    assert_eq!(reply_to(&sluicebox, 1), "id=1&text=salt+%26+pepper");
}

#[test]
fn a_template_in_a_header_is_refused() {
    let checked = connect(&pipeline("http://127.0.0.1:1", "headers.X-Tenant = '{{record.tenant}}'")).exits(2);
    assert!(checked.stderr().contains("the call's `headers`"), "{}", checked.stderr());
}

#[test]
fn a_json_type_with_a_version_is_json() {
    let headers = vec![("content-type", "application/x-amz-json-1.1".into())];
    let api = Api::start(move |_| Answer { headers: headers.clone(), ..Answer::text(r#"{"a": 1}"#) });
    assert_eq!(reply_to(&Sluicebox::run(&pipeline(&api.url, "")), 1), json!({"a": 1}));
}

fn oauth2(tokens: &Api, more: &str) -> String {
    format!(
        "[endpoints.api.oauth2]\ntoken_url = '{}'\nclient_id = 'me'\nclient_secret = 'open sesame'\n{more}",
        tokens.url
    )
}

/// Hands out `token-1`, `token-2` and so on.
fn token_server(expires_in: Value) -> Api {
    let issued = AtomicU32::new(1);
    Api::start(move |_| {
        let token = format!("token-{}", issued.fetch_add(1, Ordering::Relaxed));
        Answer::json(json!({"access_token": token, "expires_in": expires_in}))
    })
}

fn show_token(call: &Call) -> Answer {
    Answer::text(&call.headers["authorization"])
}

#[test]
fn a_token_request_takes_parameters_and_the_secret_in_its_form() {
    let (api, tokens) = (Api::start(show_token), token_server(json!(60)));
    let settings = oauth2(&tokens, "client_auth = 'POST'\nscopes = ['a', 'b']\nparameters.audience = 'https://api'");
    assert_eq!(reply_to(&Sluicebox::run(&pipeline(&api.url, &settings)), 1), "Bearer token-1");
    let asked = &tokens.calls()[0];
    assert_eq!(
        asked.text,
        "grant_type=client_credentials&scope=a+b&audience=https%3A%2F%2Fapi&client_id=me&client_secret=open+sesame"
    );
    assert!(!asked.headers.contains_key("authorization"));
}

#[test]
fn check_tries_the_token_and_quotes_why_it_was_refused() {
    let (api, tokens) = (Api::start(show_token), token_server(json!(60)));
    let config = pipeline(&api.url, &oauth2(&tokens, ""));
    assert!(connect(&config).exits(0).stdout().contains("a token was issued"));
    let refusal = json!({"error": "access_denied", "error_description": "open+sesame needs an audience"});
    tokens.answer(move |_| Answer { status: 403, ..Answer::json(refusal.clone()) });
    let said = connect(&config).exits(1).stdout();
    assert!(said.contains("answered 403 (access_denied: *** needs an audience)"), "{said}");
}

#[test]
fn a_token_is_renewed_when_its_lifetime_is_a_fraction() {
    let (api, tokens) = (Api::start(show_token), token_server(json!(0.5)));
    let (sluicebox, mut ids) = (Sluicebox::run(&pipeline(&api.url, &oauth2(&tokens, ""))), 1..);
    eventually("another token is used", || reply_to(&sluicebox, ids.next().unwrap()) != "Bearer token-1");
}

#[test]
fn a_token_without_a_lifetime_is_renewed_on_a_403() {
    let api = Api::start(|call| match call.headers["authorization"].as_str() {
        "Bearer token-1" => Answer::status(403),
        _ => show_token(call),
    });
    let tokens = token_server(Value::Null);
    let sluicebox = Sluicebox::run(&pipeline(&api.url, &oauth2(&tokens, "")));
    assert_eq!(reply_to(&sluicebox, 1), "Bearer token-2");
    eventually_eq(|| (api.count(), tokens.count()), (2, 2));
}
