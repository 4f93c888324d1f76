//! One Pub/Sub subscription over gRPC. Unlike the emulator it keeps to flow control, checks permissions, and replays
//! an ordering key from the redelivered message on, as Pub/Sub does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use h2::RecvStream;
use h2::server::SendResponse;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use sluicebox::connector::google::PubSubSettings;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

pub const NOT_FOUND: u16 = 5;
pub const RESOURCE_EXHAUSTED: u16 = 8;
const PERMISSION_DENIED: u16 = 7;

/// Stops when dropped.
pub struct FakePubSub {
    pub port: u16,
    state: Arc<Mutex<State>>,
    _running: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct State {
    pub messages: Vec<Stored>,
    pub ignores_flow_control: bool,
    /// The gRPC status of every call, and the end of every stream.
    pub failure: Option<u16>,
    /// The same for streams alone.
    pub stream_failure: Option<u16>,
    /// Nobody may look at the subscription itself, as with the subscriber role.
    pub may_not_consume: bool,
}

#[derive(Default)]
pub struct Stored {
    pub message: Published,
    pub deliveries: u32,
    pub is_out: bool,
    pub is_extended: bool,
    pub is_acknowledged: bool,
}

#[derive(Clone, Message)]
pub struct Published {
    #[prost(string, tag = 1)]
    pub data: String,
    #[prost(map = "string, string", tag = 2)]
    pub attributes: HashMap<String, String>,
    #[prost(string, tag = 3)]
    pub id: String,
    #[prost(message, required, tag = 4)]
    pub time: Timestamp,
    #[prost(string, tag = 5)]
    pub ordering_key: String,
}

#[derive(Clone, Message)]
pub struct Timestamp {
    #[prost(int64, tag = 1)]
    pub seconds: i64,
    #[prost(int32, tag = 2)]
    pub nanos: i32,
}

#[derive(Message)]
struct PullRequest {
    #[prost(int64, tag = 7)]
    max_outstanding_messages: i64,
}

#[derive(Message)]
struct PullResponse {
    #[prost(message, repeated, tag = 1)]
    received: Vec<Received>,
}

#[derive(Message)]
struct Received {
    #[prost(string, tag = 1)]
    ack_id: String,
    #[prost(message, required, tag = 2)]
    message: Published,
}

/// Both `AcknowledgeRequest` and `ModifyAckDeadlineRequest`.
#[derive(Message)]
struct LeaseRequest {
    #[prost(string, repeated, tag = 2)]
    acknowledged: Vec<String>,
    #[prost(int32, tag = 3)]
    deadline_seconds: i32,
    #[prost(string, repeated, tag = 4)]
    modified: Vec<String>,
}

#[derive(Message)]
struct Permissions {
    #[prost(string, repeated, tag = 1)]
    granted: Vec<String>,
}

impl FakePubSub {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (_running, stopped) = oneshot::channel();
        let fake = Self { port: listener.local_addr().unwrap().port(), state: Arc::default(), _running };
        let state = fake.state.clone();
        std::thread::spawn(move || {
            actix::System::new().block_on(async {
                tokio::spawn(serve(TcpListener::from_std(listener).unwrap(), state));
                stopped.await
            })
        });
        fake
    }

    pub fn settings(&self) -> PubSubSettings {
        settings_at(self.port)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The nth message, from 0, has the id 100 + n and is published n seconds and 1,500 ns after the epoch.
    pub fn publish(&self, ordering_key: &str, data: &str) {
        let mut state = self.state();
        let n = state.messages.len() as i64;
        let message = Published {
            data: data.into(),
            id: (100 + n).to_string(),
            time: Timestamp { seconds: n, nanos: 1500 },
            ordering_key: ordering_key.into(),
            attributes: HashMap::new(),
        };
        state.messages.push(Stored { message, ..Stored::default() });
    }

    /// The indexes of the messages for which it holds.
    pub fn those(&self, holds: impl Fn(&Stored) -> bool) -> Vec<usize> {
        self.state().messages.iter().enumerate().filter(|(_, stored)| holds(stored)).map(|(index, _)| index).collect()
    }
}

pub fn settings_at(port: u16) -> PubSubSettings {
    PubSubSettings { project: "p".into(), subscription: "s".into(), endpoint: Some(format!("http://127.0.0.1:{port}")) }
}

impl State {
    /// Also every later message of its ordering key, acknowledged or not.
    pub fn redeliver(&mut self, index: usize) {
        let key = self.messages[index].message.ordering_key.clone();
        let replayed = self.messages[index..].iter_mut().filter(|stored| stored.message.ordering_key == key);
        for stored in replayed.take(if key.is_empty() { 1 } else { usize::MAX }) {
            (stored.is_out, stored.is_acknowledged) = (false, false);
        }
    }

    fn deliver(&mut self, window: usize) -> Vec<Received> {
        let out = self.messages.iter().filter(|stored| stored.is_out).count();
        let room = if self.ignores_flow_control { 10 } else { window.saturating_sub(out) };
        let ready =
            self.messages.iter_mut().enumerate().filter(|(_, stored)| !stored.is_out && !stored.is_acknowledged);
        let send = |(index, stored): (usize, &mut Stored)| {
            (stored.is_out, stored.deliveries) = (true, stored.deliveries + 1);
            Received { ack_id: index.to_string(), message: stored.message.clone() }
        };
        ready.take(room).map(send).collect()
    }

    fn lease(&mut self, request: &LeaseRequest) {
        let index = |ack_id: &String| ack_id.parse::<usize>().unwrap();
        for index in request.acknowledged.iter().map(index) {
            (self.messages[index].is_out, self.messages[index].is_acknowledged) = (false, true);
        }
        for index in request.modified.iter().map(index) {
            match request.deadline_seconds {
                0 => self.redeliver(index),
                _ => self.messages[index].is_extended = true,
            }
        }
    }
}

async fn serve(listener: TcpListener, state: Arc<Mutex<State>>) {
    while let Ok((socket, _)) = listener.accept().await {
        let state = state.clone();
        tokio::spawn(async move {
            let Ok(mut connection) = h2::server::handshake(socket).await else { return };
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(answer(state.clone(), request, respond));
            }
        });
    }
}

async fn answer(
    state: Arc<Mutex<State>>,
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Option<()> {
    let (head, mut body) = request.into_parts();
    let mut bytes = Vec::new();
    while bytes.len() < 5 || bytes.len() < 5 + u32::from_be_bytes(bytes[1..5].try_into().unwrap()) as usize {
        let chunk = body.data().await?.ok()?;
        body.flow_control().release_capacity(chunk.len()).ok()?;
        bytes.extend(chunk);
    }
    let response = http::Response::builder().header("content-type", "application/grpc").body(()).unwrap();
    let mut stream = respond.send_response(response, false).ok()?;
    let mut status = state.lock().failure;
    match head.uri.path().rsplit('/').next()? {
        _ if status.is_some() => {}
        "GetSubscription" => status = Some(PERMISSION_DENIED),
        "TestIamPermissions" => {
            let granted = (!state.lock().may_not_consume).then(|| "pubsub.subscriptions.consume".into());
            stream.send_data(frame(&Permissions { granted: granted.into_iter().collect() }), false).ok()?;
        }
        "StreamingPull" => {
            let window = PullRequest::decode(&bytes[5..]).unwrap().max_outstanding_messages as usize;
            status = state.lock().stream_failure;
            while status.is_none() {
                let received = state.lock().deliver(window);
                if !received.is_empty() {
                    stream.send_data(frame(&PullResponse { received }), false).ok()?;
                }
                let reset = std::future::poll_fn(|context| stream.poll_reset(context));
                tokio::time::timeout(Duration::from_millis(5), reset).await.err()?;
                let state = state.lock();
                status = state.failure.or(state.stream_failure);
            }
        }
        _ => {
            state.lock().lease(&LeaseRequest::decode(&bytes[5..]).unwrap());
            stream.send_data(frame(&()), false).ok()?;
        }
    }
    let trailer = (http::HeaderName::from_static("grpc-status"), status.unwrap_or(0).into());
    stream.send_trailers([trailer].into_iter().collect()).ok()
}

fn frame(message: &impl Message) -> Bytes {
    let mut bytes = vec![0];
    bytes.put_u32(message.encoded_len() as u32);
    message.encode(&mut bytes).unwrap();
    bytes.into()
}
