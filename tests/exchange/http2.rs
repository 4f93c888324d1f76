//! HTTP/2.

use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream};
use http::{HeaderMap, HeaderValue, Response};
use tokio::task::yield_now;
use tokio::time::sleep;

use super::*;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Whatever HTTP/2 allows of a reply.
    Lawful,
    /// The same, and it closes each connection gracefully after 200 requests.
    GoAway,
    Faulty,
    /// Each reply takes a while, so that all requests are in flight at once.
    Slow,
    /// The first connection goes silent at its second request.
    Silent,
}

async fn start(mode: Mode, max_streams: u32) -> Server {
    Server::start(Some("h2"), async move |socket, seen| {
        let is_first = seen.connections.get() == 1;
        let Ok(mut connection) = Builder::new().max_concurrent_streams(max_streams).handshake(socket).await else {
            return;
        };
        let mut served = 0;
        while let Some(Ok((request, respond))) = connection.accept().await {
            served += 1;
            match (mode, served) {
                (Mode::GoAway, 200) => connection.graceful_shutdown(),
                (Mode::Faulty, 300) if seen.connections.get().is_multiple_of(2) => return,
                (Mode::Faulty, 300) => connection.abrupt_shutdown(Reason::INTERNAL_ERROR),
                (Mode::Silent, 2) if is_first => std::future::pending().await,
                _ => {}
            }
            let (id, random) = seen.arrival(request.uri().path());
            actix::spawn(reply(mode, id, random, request.into_body(), respond));
        }
    })
    .await
}

async fn reply(
    mode: Mode,
    id: u64,
    mut random: fastrand::Rng,
    mut request: RecvStream,
    mut respond: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let mut request_body = Vec::new();
    while let Some(frame) = request.data().await.transpose()? {
        request.flow_control().release_capacity(frame.len())?;
        request_body.extend(frame);
    }
    assert_eq!(request_body, answer(id + 1));
    if mode == Mode::Slow {
        sleep(IMPATIENCE * 2).await;
    }
    let fault = if mode == Mode::Faulty { random.u8(..50) } else { u8::MAX };
    let mut body = answer(id);
    let mut length = random.bool().then_some(body.len());
    match fault {
        0 => respond.send_reset(Reason::REFUSED_STREAM),
        1 => respond.send_reset(Reason::INTERNAL_ERROR),
        2 => length = Some(body.len() - 3),
        3 => length = Some(body.len() + 3),
        4 => sleep(IMPATIENCE * 2).await,
        _ => {}
    }
    if fault <= 1 {
        return Ok(());
    }
    if random.u8(..4) == 0 {
        respond.send_informational(Response::builder().status(103).body(()).unwrap())?;
    }
    let head = length.into_iter().fold(Response::builder(), |head, length| head.header("content-length", length));
    let mut stream = respond.send_response(head.body(()).unwrap(), false)?;
    stream.send_data(body.split_to(random.usize(..body.len())), false)?;
    yield_now().await;
    match fault {
        5 => stream.send_reset(Reason::CANCEL),
        6 => sleep(IMPATIENCE * 2).await,
        _ => {}
    }
    let has_trailers = random.u8(..4) == 0;
    stream.send_data(body, !has_trailers)?;
    if has_trailers {
        stream.send_trailers(HeaderMap::from_iter([(http::header::ETAG, HeaderValue::from(1))]))?;
    }
    Ok(())
}

#[test]
fn a_cold_burst_and_all_that_follows_share_one_connection() {
    run(async {
        let server = start(Mode::Lawful, 100).await;
        assert_eq!((ask_all(&*server.client(), PATIENCE).await, server.seen.connections.get()), (0, 1));
    });
}

#[test]
fn another_connection_is_opened_only_for_what_the_server_does_not_take() {
    run(async {
        let server = start(Mode::Slow, 8).await;
        let api = server.client();
        assert!(join_all((0..24).map(|id| ask(&*api, id))).await.iter().all(Result::is_ok));
        assert!((2..=3).contains(&server.seen.connections.get()));
    });
}

#[test]
fn a_graceful_goaway_cuts_off_no_request_and_repeats_none() {
    run(async {
        let server = start(Mode::GoAway, 100).await;
        assert_eq!((ask_all(&*server.client(), PATIENCE).await, server.seen.requests()), (0, REQUESTS));
        assert!(server.seen.connections.get() > 10);
    });
}

#[test]
fn no_fault_gives_a_request_a_wrong_answer() {
    run(async {
        let server = start(Mode::Faulty, 100).await;
        assert!(ask_all(&*server.client(), IMPATIENCE).await > REQUESTS / 20);
    });
}

#[test]
fn a_silent_connection_is_replaced_by_the_time_of_the_next_attempt() {
    run(async {
        let mut server = start(Mode::Silent, 100).await;
        server.endpoint.timeout = Duration::from_secs(3);
        let api = server.client();
        ask(&*api, 1).await.unwrap();
        assert!(timeout(server.endpoint.timeout, ask(&*api, 2)).await.is_err());
        let again = timeout(Duration::from_secs(30), ask(&*api, 2)).await;
        assert_eq!((again.unwrap().unwrap().body, server.seen.connections.get()), (answer(2), 2));
    });
}

#[test]
fn a_reply_is_not_read_past_max_response() {
    run(async {
        let mut server = start(Mode::Lawful, 100).await;
        server.endpoint.max_response = bytesize::ByteSize::kib(20);
        let api = server.client();
        for id in (1..9).map(|count| count * 97) {
            assert!(matches!(ask(&*api, id).await, Err(TransportError::Unusable(why)) if why.contains("max_response")));
            assert_eq!(ask(&*api, id + 1).await.unwrap().body, answer(id + 1));
        }
    });
}
