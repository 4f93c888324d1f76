//! HTTP/1.1, plain and over TLS.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::task::yield_now;
use tokio::time::sleep;

use super::*;
use crate::support::ClosedPort;

type Socket = BufReader<Box<dyn Io>>;

/// The request's path and the length of its body.
pub async fn read_head(socket: &mut Socket) -> io::Result<(String, usize)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if socket.read_line(&mut head).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    Ok((head.split(' ').nth(1).unwrap().into(), length.unwrap_or(0)))
}

pub async fn write(socket: &mut Socket, text: &str) -> io::Result<()> {
    socket.write_all(text.replace('|', "\r\n").as_bytes()).await?;
    socket.flush().await
}

/// Answers in any way that HTTP allows, and with `has_faults` in those that it does not.
async fn misbehave(socket: Box<dyn Io>, seen: &Seen, has_faults: bool) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        let (path, length) = read_head(&mut socket).await?;
        let mut request_body = vec![0; length];
        socket.read_exact(&mut request_body).await?;
        let (id, mut random) = seen.arrival(&path);
        assert_eq!(request_body, answer(id + 1));
        let body = String::from_utf8(answer(id).into()).unwrap();
        let with_length = |length: usize| format!("HTTP/1.1 200 OK|Content-Length: {length}||{body}");
        let (plain, (first, second)) = (with_length(body.len()), body.split_at(body.len() / 2));
        let chunked = format!(
            "HTTP/1.1 200 OK|Transfer-Encoding: chunked||{:x};a=b|{first}|{:X}|{second}|0|",
            first.len(),
            second.len()
        );

        if has_faults && body.len() < 1000 && random.u8(..8) == 0 {
            let (reply, then_close) = match random.u8(..11) {
                0 => (String::new(), true),
                1 => (plain[..random.usize(1..plain.len())].into(), true),
                2 => (chunked[..random.usize(1..chunked.len() - 2)].into(), true),
                3 => (with_length(body.len() - 3), false),
                4 => (with_length(body.len() + 3), random.bool()),
                5 => (format!("{plain}HTTP/1.1 408 Timeout|Content-Length: 0||"), false),
                6 => (format!("{chunked}|junk"), false),
                7 => (format!("HTTP/1.1 101 Switching Protocols||{plain}"), false),
                8 => (format!("{plain}|"), false),
                9 => (plain, true),
                _ => {
                    let (early, late) = plain.split_at(random.usize(..plain.len()));
                    write(&mut socket, early).await?;
                    sleep(IMPATIENCE * 2).await;
                    (late.into(), false)
                }
            };
            write(&mut socket, &reply).await?;
            if then_close {
                return Ok(());
            }
            continue;
        }

        let interim = ["HTTP/1.1 100 Continue||", "HTTP/1.1 102 Processing||", "HTTP/1.1 103 Early Hints|Link: </a>||"];
        let mut reply: String =
            (0..random.u8(..6).saturating_sub(3)).map(|_| random.choice(interim).unwrap()).collect();
        let (last, then_close) = match random.u8(..100) {
            0 => (format!("HTTP/1.1 200 OK||{body}"), true),
            1 => (plain.replace("HTTP/1.1", "HTTP/1.0"), true),
            2 => (plain.replace("OK|", "OK|Connection: close|"), true),
            3..20 => (chunked + "Server-Timing: total|X-Sum: 1||", false),
            20..40 => (chunked + "|", false),
            _ => (plain, false),
        };
        reply = (reply + &last).replace('|', "\r\n");
        while !reply.is_empty() {
            let rest = reply.split_off(if random.bool() { reply.len() } else { random.usize(1..=reply.len()) });
            write(&mut socket, &std::mem::replace(&mut reply, rest)).await?;
            yield_now().await;
        }
        if then_close {
            return socket.shutdown().await;
        }
    }
}

#[test]
fn whatever_http_allows_is_read_at_the_first_attempt_on_few_connections() {
    for protocol in [None, Some("http/1.1")] {
        run(async {
            let server =
                Server::start(protocol, async |socket, seen| drop(misbehave(socket, &seen, false).await)).await;
            assert_eq!((ask_all(&*server.client(), PATIENCE).await, server.seen.requests()), (0, REQUESTS));
            // Three replies in a hundred end their connection.
            assert!(server.seen.connections.get() < WORKERS + REQUESTS as usize / 20);
        });
    }
}

#[test]
fn no_fault_gives_a_request_a_wrong_answer() {
    for protocol in [None, Some("http/1.1")] {
        run(async {
            let server = Server::start(protocol, async |socket, seen| drop(misbehave(socket, &seen, true).await)).await;
            assert!(ask_all(&*server.client(), IMPATIENCE).await > REQUESTS / 20);
            assert!(server.seen.connections.get() < server.seen.requests() as usize * 3 / 4);
        });
    }
}

#[test]
fn a_server_that_has_answered_twice_gets_a_new_connection_for_each_request() {
    run(async {
        let server = Server::start(None, async |socket, seen| {
            let mut socket = BufReader::new(socket);
            while let Ok((path, _)) = read_head(&mut socket).await {
                let (id, _) = seen.arrival(&path);
                let reply = format!("HTTP/1.1 200 OK|Content-Length: 1||{id}");
                // The first time, both answers come together. Later, the second waits for the next request.
                let _ = write(&mut socket, &reply.repeat(if id == 0 { 2 } else { 1 })).await;
                let _ = socket.fill_buf().await;
                let _ = write(&mut socket, &reply).await;
            }
        })
        .await;
        let api = server.client();
        for id in 0..10 {
            assert_eq!(send(&*api, &Request::new("GET", &format!("/{id}"), None)).await.unwrap().body, id.to_string());
        }
    });
}

/// Sends `reply` as soon as it has a request's head, and reads no further.
pub async fn replying(protocol: Option<&str>, reply: &'static str) -> Server {
    Server::start(protocol, async move |socket, _| {
        let mut socket = BufReader::new(socket);
        read_head(&mut socket).await.unwrap();
        write(&mut socket, reply).await.unwrap();
        std::future::pending().await
    })
    .await
}

#[test]
fn an_empty_reply_may_name_a_compression() {
    run(async {
        for (method, reply) in [
            ("HEAD", "HTTP/1.1 200 OK|Content-Encoding: gzip||"),
            ("GET", "HTTP/1.1 204 No Content|Content-Encoding: gzip||"),
            ("GET", "HTTP/1.1 200 OK|Content-Encoding: gzip|Content-Length: 0||"),
        ] {
            let api = replying(None, reply).await.client();
            assert_eq!(send(&*api, &Request::new(method, "/", None)).await.unwrap().body, "");
        }
    });
}

#[test]
fn a_refusal_is_heard_in_the_middle_of_an_upload_and_whatever_its_size() {
    run(async {
        let api = replying(None, "HTTP/1.1 413 Too Large|Content-Length: 999999999||").await.client();
        let upload = Request::new("POST", "/", Some(Value::Bytes(vec![0; 32 << 20].into())));
        assert_eq!(send(&*api, &upload).await.unwrap().status, 413);
    });
}

#[test]
fn an_ipv6_address_is_checked_against_the_certificate() {
    run(async {
        let mut server = replying(Some("http/1.1"), "HTTP/1.1 204 No Content||").await;
        server.endpoint.url = server.endpoint.url.expose().replace("127.0.0.1", "[::ffff:127.0.0.1]").as_str().into();
        assert_eq!(ask(&*server.client(), 1).await.unwrap().status, 204);
    });
}

#[test]
fn an_error_tells_whether_the_request_can_have_arrived() {
    run(async {
        let (mut server, closed) = (replying(None, "no HTTP|").await, ClosedPort::new());
        assert!(matches!(ask(&*server.client(), 1).await, Err(TransportError::Broken(_))));
        server.endpoint.url = format!("http://{}", closed.address()).as_str().into();
        assert!(matches!(ask(&*server.client(), 1).await, Err(TransportError::Unreachable(_))));

        // This one never begins its TLS handshake.
        let mut server = Server::start(None, async |_socket, _| std::future::pending().await).await;
        server.endpoint.url = server.endpoint.url.expose().replace("http:", "https:").as_str().into();
        server.endpoint.timeout = IMPATIENCE;
        assert!(matches!(ask(&*server.client(), 1).await, Err(TransportError::Unreachable(_))));
    });
}

#[test]
fn a_calls_headers_replace_only_the_defaults() {
    run(async {
        let mut server = Server::start(None, async |mut socket, _| {
            let mut request = vec![0; 1000];
            let length = socket.read(&mut request).await.unwrap();
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
            socket.write_all(&[head.as_bytes(), &request[..length]].concat()).await.unwrap();
        })
        .await;
        server.endpoint.headers.insert("X-Key".into(), "own".into());
        let with = |headers: &[(&str, &str)]| Request {
            headers: headers.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            ..Request::form("POST", "/", [("a", "b c")])
        };
        let request =
            with(&[("x-key", "no"), ("Host", "no"), ("Content-Length", "0"), ("User-Agent", "me"), ("X-Tenant", "é")]);
        let echo = send(&*server.client(), &request).await.unwrap().body;
        let host = &server.endpoint.url.expose()["http://".len()..];
        let expected = format!(
            "POST / HTTP/1.1|host: {host}|x-key: own|User-Agent: me|X-Tenant: é|accept-encoding: gzip|\
             content-type: application/x-www-form-urlencoded|content-length: 5||a=b+c"
        );
        assert_eq!(echo, expected.replace('|', "\r\n"));

        let injection = send(&*server.client(), &with(&[("X-Tenant", "a\r\nX-Admin: yes")])).await;
        assert!(matches!(injection, Err(TransportError::Unusable(cause)) if cause.contains("X-Tenant")));
    });
}
