//! Rows as records of a topic.

use async_trait::async_trait;
use rdkafka::message::{Header, OwnedHeaders};
use sluicebox_actors::port::{PortResult, Refusal, Row, Sink};
use tokio::sync::Mutex;

use super::acceptance::Acceptance;
use super::connection::{Connection, Role};
use super::context::Context;
use super::producer::{Delivery, OrderedProducer, Record};

const ID_HEADER: &str = "sluicebox-id";

pub struct KafkaSink {
    name: String,
    topic: String,
    state: Mutex<State>,
}

struct State {
    producer: OrderedProducer,
    /// The rows of an `append` that failed. When they are offered again, their delivery goes on where it was.
    interrupted: Option<(Vec<Row>, Delivery)>,
}

impl KafkaSink {
    pub fn new(connection: &Connection, topic: &str) -> Self {
        let acceptance = Acceptance::watch(connection, topic);
        let producer = OrderedProducer::new(connection.config(Role::Producer), Context::new(connection), acceptance);
        let state = Mutex::new(State { producer, interrupted: None });
        Self { name: format!("kafka topic {topic}"), topic: topic.into(), state }
    }

    fn record<'a>(&'a self, row: &'a Row) -> Record<'a> {
        let id = Header { key: ID_HEADER, value: Some(&row.origin.id()) };
        Record {
            key: row.key.as_ref().map(|key| key.as_str().as_bytes()),
            payload: row.json.as_ref().map(String::as_bytes),
            ..Record::to(&self.topic).headers(OwnedHeaders::new_with_capacity(1).insert(id))
        }
    }
}

#[async_trait(?Send)]
impl Sink for KafkaSink {
    fn name(&self) -> &str {
        &self.name
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        let mut state = self.state.lock().await;
        let resumed = state.interrupted.take().filter(|(offered, _)| offered == rows);
        let mut delivery = resumed.map_or_else(|| Delivery::of(rows.len()), |(_, delivery)| delivery);
        let outcome = state.producer.deliver(&mut delivery, |index| self.record(&rows[index])).await;
        if outcome.is_err() {
            state.interrupted = Some((rows.to_vec(), delivery));
        }
        outcome
    }
}
