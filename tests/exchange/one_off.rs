//! Requests that are not calls, such as a schema registry's, which go through awc.

use sluicebox_actors::enrich::http::Remote;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::sleep;

use super::http1::{read_head, replying, write};
use super::*;

async fn get(server: &Server, id: u64) -> Result<HttpResponse, TransportError> {
    let api = Remote::new(&["registry"], &server.endpoint).unwrap().one_off_client();
    send(&*api, &Request::new("GET", &format!("/{id}"), None)).await
}

#[test]
fn each_request_has_a_connection_of_its_own_and_gets_past_an_interim_reply() {
    for protocol in [None, Some("http/1.1")] {
        run(async {
            let server = Server::start(protocol, async |socket, seen| {
                let mut socket = BufReader::new(socket);
                let (id, _) = seen.arrival(&read_head(&mut socket).await.unwrap().0);
                let interim = if id == 1 { "HTTP/1.1 103 Early Hints||" } else { "" };
                let _ = write(&mut socket, &format!("{interim}HTTP/1.1 200 OK|Content-Length: 1||{id}")).await;
                let _ = socket.fill_buf().await;
            })
            .await;
            let api = Remote::new(&["registry"], &server.endpoint).unwrap().one_off_client();
            for id in 0..4 {
                let response = send(&*api, &Request::new("GET", &format!("/{id}"), None)).await;
                assert_eq!(response.unwrap().body, id.to_string());
            }
            assert_eq!((server.seen.connections.get(), server.seen.requests()), (5, 5));
        });
    }
}

#[test]
fn an_http2_connection_is_closed_after_its_one_request() {
    run(async {
        let served = Rc::new(Cell::new(None));
        let at_close = served.clone();
        let server = Server::start(Some("h2"), async move |socket, _| {
            let (mut connection, mut count) = (h2::server::handshake(socket).await.unwrap(), 0);
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                count += 1;
                let stream = respond.send_response(http::Response::new(()), false);
                let _ = stream.and_then(|mut stream| stream.send_data("ok".into(), true));
            }
            at_close.set(Some(count));
        })
        .await;
        assert_eq!(get(&server, 1).await.unwrap().body, "ok");
        while served.get().is_none() {
            sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(served.get(), Some(1));
    });
}

#[test]
fn a_close_ends_only_a_reply_that_states_no_length() {
    for protocol in [None, Some("http/1.1")] {
        run(async {
            let server = Server::start(protocol, async |socket, _| {
                let mut socket = BufReader::new(socket);
                let length = if read_head(&mut socket).await.unwrap().0 == "/1" { "" } else { "Content-Length: 3|" };
                write(&mut socket, &format!("HTTP/1.1 200 OK|{length}|ok")).await.unwrap();
            })
            .await;
            assert_eq!(get(&server, 1).await.unwrap().body, "ok");
            assert!(matches!(get(&server, 2).await, Err(TransportError::Broken(_))));
        });
    }
}

#[test]
fn a_certificate_is_checked_against_the_urls_host_and_a_reply_against_the_limit() {
    run(async {
        let mut server = replying(Some("http/1.1"), "HTTP/1.1 200 OK|Content-Length: 2||ok").await;
        let usual = server.endpoint.clone();
        server.endpoint.headers.insert("Host".into(), "elsewhere.test".into());
        assert_eq!(get(&server, 1).await.unwrap().body, "ok");
        server.endpoint.url = usual.url.expose().replace("127.0.0.1", "[::ffff:127.0.0.1]").as_str().into();
        assert_eq!(get(&server, 1).await.unwrap().body, "ok");

        server.endpoint = Endpoint { max_response: bytesize::ByteSize::b(1), ..usual.clone() };
        assert!(matches!(get(&server, 1).await, Err(TransportError::Unusable(why)) if why.contains("max_response")));
        server.endpoint = Endpoint { ca: None, ..usual };
        assert!(matches!(get(&server, 1).await, Err(TransportError::Unreachable(why)) if why.contains("`ca`")));
    });
}
