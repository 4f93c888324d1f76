//! The BigQuery sink on its own.

use serde_json::json;
use sluicebox::connector::google::{BigQuerySettings, BigQuerySink, ProbeError};
use sluicebox_actors::port::{Offset, Origin, Refusal, Row, Sink};

use super::fake_bigquery::{FakeBigQuery, Turn};
use crate::support::proxy::Proxy;

fn start() -> (FakeBigQuery, BigQuerySink) {
    let fake = FakeBigQuery::start();
    let sink = BigQuerySink::new(&fake.settings());
    (fake, sink)
}

fn row(offset: i64, json: &str) -> Row {
    Row { origin: Origin { offset: Offset(offset), ..Origin::default() }, key: None, json: Some(json.into()) }
}

fn rows(count: i64, data: &str) -> Vec<Row> {
    (0..count).map(|id| row(id, &format!(r#"{{"id":{id},"data":"{data}"}}"#))).collect()
}

#[actix::test]
async fn an_invalid_row_is_refused_and_its_stopped_neighbours_are_sent_again() {
    let (fake, sink) = start();
    fake.state().script = [Turn::Partly(vec![(0, "stopped"), (1, "invalid"), (2, "stopped")])].into();
    let refusals = sink.append(&rows(3, "a")).await.unwrap();
    assert_eq!(refusals, [Refusal { index: 1, reason: "invalid in column id: Cannot convert".into() }]);
    assert_eq!(fake.ids(), [0, 2]);
    assert_eq!(fake.state().written[1], json!({"insertId": "0-0-2", "json": {"id": "2", "data": "a"}}));
}

#[actix::test]
async fn a_partial_insert_followed_by_an_outage_doubles_no_row() {
    let (fake, sink) = start();
    fake.state().script = [
        Turn::Partly(vec![(1, "invalid"), (2, "backendError"), (3, "timeout")]),
        Turn::Fail(403, "quotaExceeded"),
        Turn::Partly(vec![(0, "stopped"), (1, "backendError")]),
        Turn::Fail(503, "backendError"),
    ]
    .into();
    let rows = rows(4, "a");
    for cause in ["quotaExceeded", "backendError", "HTTP 503"] {
        let error = sink.append(&rows).await.unwrap_err().0;
        assert!(error.contains(cause) && !error.contains("grant"), "{error}");
    }
    assert_eq!(sink.append(&rows).await.unwrap().iter().map(|refusal| refusal.index).collect::<Vec<_>>(), [1]);
    assert_eq!(fake.ids(), [0, 2, 3]);
}

#[actix::test]
async fn requests_keep_within_the_limits_on_rows_and_bytes() {
    let (fake, sink) = start();
    assert_eq!(sink.append(&rows(10_001, "a")).await.unwrap(), []);
    assert_eq!(fake.state().inserts, 2);
    assert!(fake.ids().into_iter().eq(0..10_001));

    let (fake, sink) = start();
    fake.state().script = [Turn::Well, Turn::Fail(429, "rateLimitExceeded")].into();
    let large = rows(3, &"a".repeat(3_500_000));
    sink.append(&large).await.unwrap_err();
    assert_eq!(sink.append(&large).await.unwrap(), []);
    assert_eq!(fake.ids(), [0, 1, 2]);
}

#[actix::test]
async fn a_row_that_no_request_can_carry_is_refused_alone() {
    let (fake, sink) = start();
    let mut rows = rows(7, "a");
    rows[1].json = Some("[1]".into());
    rows[2].json = None;
    rows[3].json = Some(format!(r#"{{"data":"{}"}}"#, "a".repeat(10_000_000)));
    rows[5].json = Some(format!(r#"{{"data":{}{}}}"#, "[".repeat(200), "]".repeat(200)));
    let refusals = sink.append(&rows).await.unwrap();
    assert_eq!(refusals.len(), 3);
    for (refusal, (index, says)) in refusals.iter().zip([(1, "JSON object"), (3, "10 MB"), (5, "too deep")]) {
        assert!(refusal.index == index && refusal.reason.contains(says), "{refusal:?}");
    }
    assert_eq!(fake.ids(), [0, 4, 6]);
}

#[actix::test]
async fn a_column_added_while_running_is_encoded_by_its_type() {
    let (fake, sink) = start();
    sink.append(&rows(1, "a")).await.unwrap();
    fake.state().columns.push(json!({"name": "total", "type": "NUMERIC"}));
    sink.append(&[row(1, r#"{"total":0.100000000000000001}"#)]).await.unwrap();
    assert_eq!(fake.state().written[1]["json"], json!({"total": "0.100000000000000001"}));
}

#[actix::test]
async fn a_row_waits_for_a_new_column_and_dies_of_an_unknown_one() {
    let (fake, sink) = start();
    let parts =
        json!({"name": "parts", "type": "RECORD", "mode": "REPEATED", "fields": [{"name": "N", "type": "INTEGER"}]});
    fake.state().columns.push(parts);
    fake.state().script = [Turn::NoSuchField("parts[0].n"), Turn::Well, Turn::NoSuchField("parts[0].m")].into();
    let known = [row(0, r#"{"id":0,"parts":[{"n":1}]}"#)];
    assert!(sink.append(&known).await.unwrap_err().0.contains("no such field"));
    assert_eq!((sink.append(&known).await.unwrap(), fake.ids()), (vec![], vec![0]));
    assert!(sink.append(&[row(1, r#"{"parts":[{"m":1}]}"#)]).await.unwrap()[0].reason.contains("parts[0].m"));
}

#[actix::test]
async fn the_probe_tells_a_definite_fault_from_a_passing_one() {
    let (fake, sink) = start();
    sink.probe().await.unwrap();
    for (status, reason, is_definite, says) in [
        (404, "notFound", true, "never creates"),
        (403, "accessDenied", true, "dataEditor"),
        (401, "authError", true, "GOOGLE_APPLICATION_CREDENTIALS"),
        (403, "rateLimitExceeded", false, "rateLimitExceeded"),
        (500, "internalError", false, "HTTP 500"),
    ] {
        fake.state().failure = Some((status, reason));
        let error = sink.probe().await.unwrap_err();
        assert_eq!(matches!(error, ProbeError::Definite(_)), is_definite, "{error}");
        assert!(error.to_string().contains("p.d.t") && error.to_string().contains(says), "{error}");
        assert!(sink.append(&rows(1, "a")).await.unwrap_err().0.contains(says));
    }
    fake.state().failure = None;
    fake.state().is_read_only = true;
    assert!(matches!(sink.probe().await, Err(ProbeError::Definite(cause)) if cause.contains("dataEditor")));

    let closed = Proxy::start(0);
    closed.set_down(true);
    let settings = BigQuerySettings { endpoint: Some(format!("http://127.0.0.1:{}", closed.port)), ..fake.settings() };
    assert!(matches!(BigQuerySink::new(&settings).probe().await, Err(ProbeError::Unreachable(_))));
}

#[actix::test]
async fn null_is_sent_and_only_absence_is_left_to_a_default() {
    let (fake, sink) = start();
    assert_eq!(sink.append(&[row(0, r#"{"id":0,"data":null}"#), row(1, r#"{"id":1}"#)]).await.unwrap(), []);
    let sent: Vec<_> = fake.state().written.iter().map(|row| row["json"].clone()).collect();
    assert_eq!(sent, [json!({"id": "0", "data": null}), json!({"id": "1"})]);
}
