//! `sluicebox demo`: the colors job on the real pipeline, with every server built in.

mod api;
mod story;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use futures_util::stream::FuturesOrdered;
use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::{Value, json};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::pipeline::Pipeline;
use tokio::time::{Instant, sleep};

use self::story::Story;
use super::process::{Signals, say};
use crate::admin::{self, Instance};
use crate::config::{AdminSection, Config, Listen};
use crate::connector::wire;
use crate::rehearsal::Tap;

const COLORS: &str = include_str!("../../../config/colors.toml");
const DATA: &str = "colors";
const CONTROL: &str = "colors-control";
const PALETTE: [&str; 8] = ["red", "orange", "yellow", "green", "teal", "blue", "violet", "pink"];
const SHADES: usize = 50;

#[derive(clap::Args)]
pub struct Options {
    /// Keep running on generated traffic, with the dashboard
    #[arg(long)]
    serve: bool,
    /// The dashboard's loopback port; 0 takes a free one
    #[arg(long, default_value_t = Listen::default().0.port(), requires = "serve")]
    port: u16,
}

pub async fn run(options: Options) -> Result<()> {
    let mut signals = Signals::listen()?;
    let cluster = MockCluster::new(1)?;
    cluster.create_topic(DATA, 2, 1)?;
    cluster.create_topic(CONTROL, 1, 1)?;
    let brokers = cluster.bootstrap_servers();
    let producer = Producer(ClientConfig::new().set("bootstrap.servers", &brokers).create()?);

    // Unlike a real broker, the built-in one sits out the whole wait even when a message has come.
    let text = COLORS.replace("[source]", "[source]\nproperties.fetch.wait.max.ms = 10");
    let outage = api::Outage::default();
    let text = text.replace("localhost:9092", &brokers).replace("http://localhost:5000", &api::serve(outage.clone())?);
    let mut config = Config::parse(Path::new("config/colors.toml"), &text, &|_| None)?;
    let listen = Listen(SocketAddr::new(Listen::default().0.ip(), options.port));
    config.sections.admin = Some(AdminSection { listen, ..AdminSection::default() });

    let (store, printed, blockers) = (MemoryStore::default(), Tap::default(), Blockers::default());
    let mut ports = wire::ports(&config, Arc::new(store.clone()), &blockers)?;
    ports.sinks = vec![Box::new(printed.clone())];
    let pipeline = Pipeline::start(config.settings(), ports)?;
    let instance = Arc::new(Instance { config, blockers, pipeline: OnceLock::from(pipeline.clone()) });
    let dashboard = options.serve.then(|| admin::serve(instance)).transpose()?;

    let show = async {
        Story { pipeline: &pipeline, producer: &producer, store, printed, outage }.tell().await?;
        let Some(address) = dashboard else {
            return Ok(say("`sluicebox demo --serve` keeps it running on generated traffic, with the dashboard.")?);
        };
        say(format!("Running on generated traffic until Ctrl-C. The dashboard: http://{address}/"))?;
        generate(&producer).await
    };
    let result = tokio::select! {
        result = show => result,
        () = signals.stop_requested() => Ok(()),
    };
    pipeline.stop().await;
    result
}

struct Producer(FutureProducer);

impl Producer {
    async fn send(&self, topic: &str, key: &str, payload: &str) -> Result<()> {
        let record = FutureRecord::to(topic).key(key).payload(payload);
        self.0.send(record, Duration::ZERO).await.map_err(|(error, _)| error)?;
        Ok(())
    }

    /// Sends a record for each color and value, all at once and in order.
    async fn send_all(&self, records: impl IntoIterator<Item = (String, Value)>) -> Result<()> {
        let send = async |(color, value): (String, Value)| {
            self.send(DATA, &color, &json!({"color": color, "value": value}).to_string()).await
        };
        records.into_iter().map(send).collect::<FuturesOrdered<_>>().try_collect().await
    }
}

/// A swelling stream in which most records repeat their key's value, and now and then one is faulty.
async fn generate(producer: &Producer) -> Result<()> {
    let mut values = [0; PALETTE.len() * SHADES];
    let started = Instant::now();
    for tick in 0_u64.. {
        let count = 40.0 + 15.0 * (started.elapsed().as_secs_f64() / 4.0).sin() + 8.0 * fastrand::f64();
        let mut records = Vec::new();
        for _ in 0..count as usize {
            let at = fastrand::usize(..values.len());
            if values[at] == 0 || fastrand::u8(..10) == 0 {
                values[at] = fastrand::i32(1..100);
            }
            let color = match (PALETTE[at % PALETTE.len()], at / PALETTE.len()) {
                (name, 0) => name.into(),
                (name, shade) => format!("{name}-{shade}"),
            };
            let value = if records.is_empty() && tick % 200 == 20 { json!("seven") } else { json!(values[at]) };
            records.push((color, value));
        }
        producer.send_all(records).await?;
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
