//! Requests through tinyproxy.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::json;

use super::endpoints::{connect, pipeline, reply_to};
use crate::support::ClosedPort;
use crate::support::api::{Answer, Api};
use crate::support::certificates::Certificates;
use crate::support::sluicebox::{Launch, Sluicebox};
use crate::support::tinyproxy::{PASSWORD, Tinyproxy};

fn address(api: &Api) -> &str {
    api.url.split_once("://").unwrap().1
}

#[test]
fn calls_and_tokens_go_through_the_proxy_and_its_password_no_further() {
    let (proxy, certificates) = (Tinyproxy::start(""), Certificates::new());
    for is_tls in [false, true] {
        let start = |answer: Answer| match is_tls {
            true => Api::start_tls(certificates.for_server(false), move |_| answer.clone()),
            false => Api::start(move |_| answer.clone()),
        };
        let (api, tokens) = (start(Answer::text("hello")), start(Answer::json(json!({"access_token": "t"}))));
        let (proxy_url, ca, token_url) = (proxy.url(), certificates.file("ca.pem"), &tokens.url);
        let settings = format!(
            "proxy = '{proxy_url}'\nca = {ca:?}\n\
             oauth2 = {{ token_url = '{token_url}', client_id = 'a', client_secret = 'b' }}"
        );
        let config = pipeline(&api.url, &settings);
        let sluicebox = Sluicebox::run(&config);
        assert_eq!([1, 2, 3].map(|id| reply_to(&sluicebox, id)), ["hello"; 3]);
        for server in [&api, &tokens] {
            assert!(proxy.has_seen(&format!(
                "{}{}",
                if is_tls { "CONNECT " } else { "POST http://" },
                address(server)
            )));
            assert!(server.calls().iter().all(|call| !call.headers.contains_key("proxy-authorization")));
        }
        assert!(connect(&config).exits(0).stdout().contains(&format!("through the proxy {}", proxy.address)));
    }
}

#[test]
fn check_names_what_is_wrong_with_the_proxy() {
    let (proxy, closed) = (Tinyproxy::start(""), ClosedPort::new());
    for scheme in ["http", "https"] {
        for (proxy_url, says) in [
            (format!("http://{}", proxy.address), "wants a user and password"),
            (proxy.url().replace(PASSWORD, "hunter2-but-wrong"), "user and password"),
            (proxy.url().replace(&proxy.address, &closed.address()), "cannot reach the proxy"),
            (proxy.url(), "through the proxy"),
        ] {
            let config = pipeline(&format!("{scheme}://{}", closed.address()), &format!("proxy = '{proxy_url}'"));
            let said = connect(&config).exits(1).stdout();
            assert!(said.contains(says) && !said.contains("hunter2"), "{said}");
        }
    }
}

/// A second proxy for tinyproxy to pass CONNECT on to, whose every tunnel ends at `api`.
fn tunnels_to(api: &Api) -> String {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), address(api).to_owned());
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut near in listener.incoming().flatten() {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                let mut byte = [0];
                near.read_exact(&mut byte).unwrap();
                head.extend(byte);
            }
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let far = TcpStream::connect(&target).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    address
}

/// The variables leave loopback addresses out, so the server is `api.test`, a name that only the proxy can follow.
#[test]
fn the_variables_are_followed_by_calls_and_by_every_other_client() {
    let certificates = Certificates::new();
    let plain = Api::start(|_| Answer::text("hello"));
    let secure = Api::start_tls(certificates.for_server(false), |_| Answer::text("hello"));
    for (url, variable, upstream) in [
        ("http://api.test", "http_proxy", address(&plain).to_owned()),
        ("https://api.test", "HTTPS_PROXY", tunnels_to(&secure)),
    ] {
        let proxy = Tinyproxy::start(&format!("Upstream http {upstream}"));
        let start = |launch: Launch| {
            let launch = ["HTTP_PROXY", "NO_PROXY", "no_proxy"].iter().fold(launch, |it, name| it.env(name, ""));
            launch.env(variable, &proxy.url()).env("SSL_CERT_FILE", certificates.file("ca.pem").to_str().unwrap())
        };
        assert_eq!(reply_to(&start(Launch::run(&pipeline(url, ""))).start(), 1), "hello");
        assert_eq!(start(Launch::new(&["ctl", "--url", url, "metrics"])).exits(0).stdout().trim(), "hello");
    }
}

#[test]
fn loopback_and_false_pass_the_variables_by() {
    let api = Api::start(|_| Answer::text("hello"));
    let unusable = "socks5://127.0.0.1:1";
    connect(&pipeline(&api.url, "")).env("HTTP_PROXY", unusable).exits(0);
    let check = |settings| {
        let launch = Launch::new(&["check", "job.toml"]).file("job.toml", pipeline("http://api.test", settings));
        launch.env("HTTP_PROXY", unusable)
    };
    check("proxy = false").exits(0);
    assert!(check("").exits(2).stderr().contains("HTTP_PROXY is unusable"));
}

#[test]
#[cfg(feature = "registry")]
fn a_schema_registry_is_reached_through_its_proxy() {
    let (proxy, registry) = (Tinyproxy::start(""), Api::start(|_| Answer::json(json!({"schema": "\"int\""}))));
    let settings = json!({"schema_registry": {"url": registry.url, "proxy": proxy.url()}});
    let settings: sluicebox::connector::format::FormatSettings = serde_json::from_value(settings).unwrap();
    actix::System::new().block_on(settings.probe()).unwrap();
    assert!(proxy.has_seen(&format!("GET {}/schemas/ids/1", registry.url)));
}
