//! Tokens reach every attempt, and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use oxeye::{ErrorKind, Token};
use oxeye_server::Server;
use oxeye_testkit::{Code, Method, Reason, simulate};
use tokio::time::{Instant, sleep};

use crate::common::{Remote, Trace, fails, in_runtime, value};
use crate::support::{Stage, millis, seconds};

const SECRET: &str = "s3cr3t-t0k3n";

/// Gives what `answer` makes of the number of times that it has been asked before.
fn counting(answer: fn(usize) -> Result<String, &'static str>) -> Token {
    let asked = Arc::new(AtomicUsize::new(0));
    Token::provider(move || std::future::ready(answer(asked.fetch_add(1, Relaxed))))
}

#[test]
fn a_token_opens_every_method_and_shows_in_no_log_error_or_debug_output() {
    let server = Remote::start(Server::builder().auth_token(SECRET));
    let (trace, file) = (Trace::capture(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, format!("\u{feff}{SECRET}\r\n")).unwrap();
    let mut shown = String::new();
    in_runtime(async {
        let provider = counting(|_| Ok(SECRET.into()));
        for token in [Token::fixed(SECRET), Token::file(file.path()), provider] {
            let builder = server.builder().token(token.clone());
            let client = builder.clone().connect().await.unwrap();
            let events = client.notifications().await.unwrap();
            client.put("/a", "v").ephemeral().await.unwrap();
            assert_eq!(value(&client, "/a").await, "v");
            assert_eq!(client.list().collect().await.unwrap(), ["/a"]);
            shown += &format!("{token:?} {builder:?} {client:?} {events:?} {:?}", client.list());
            client.close().await;
        }
        fails(server.builder().connect().await, ErrorKind::Unauthenticated, "");
        for (token, kind) in [
            (Token::fixed(format!("{SECRET}x")), ErrorKind::Unauthenticated),
            (Token::fixed(format!("Bearer {SECRET}")), ErrorKind::InvalidConfig),
            (counting(|_| Ok(format!("{SECRET}\nmore"))), ErrorKind::Unauthenticated),
        ] {
            shown +=
                &format!("{:?}", fails(server.builder().token(token).connect().await, kind, ""));
        }
    });
    shown += &trace.text();
    assert!(shown.contains("h2::") && shown.contains("oxeye::"));
    assert!(!shown.contains(SECRET));
}

#[test]
fn a_token_that_the_server_quotes_is_left_out_of_the_error() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().token(Token::fixed(SECRET)).connect().await.unwrap();
        let quote = oxeye_testkit::Status::new(Code::Unauthenticated, format!("bad: '{SECRET}'"));
        stage.proxy.calls(Method::Read).refuse(quote);
        fails(client.get("/a").await, ErrorKind::Unauthenticated, "bad: '[token]'");
    });
}

#[test]
fn every_attempt_asks_the_provider() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client =
            stage.builder().token(counting(|n| Ok(n.to_string()))).connect().await.unwrap();
        for method in [Method::CreateSession, Method::WriteStream, Method::Read, Method::List] {
            stage.proxy.calls(method).times(2).refuse(Reason::NotInitialized);
        }
        client.put("/a", "v").ephemeral().await.unwrap();
        client.get("/a").await.unwrap();
        client.list().collect().await.unwrap();
        sleep(seconds(6)).await;

        let calls = stage.proxy.calls(Method::ALL).log();
        let mut tokens: Vec<_> = calls.iter().map(|c| c.header("authorization").unwrap()).collect();
        tokens.sort();
        tokens.dedup();
        assert!(tokens.len() == calls.len() && calls.len() > 12, "{tokens:?}");
    });
}

#[test]
fn a_rotated_token_keeps_requests_working_and_a_lasting_rejection_is_told() {
    simulate(0, async |network| {
        let (stage, start) = (Stage::start(&network, 1).await, Instant::now());
        let valid = move |at: Instant| format!("token-{}", (at - start).as_secs() / 2);
        let expired = stage.proxy.calls(Method::ALL).filter(move |call| {
            call.header("authorization") != Some(&format!("Bearer {}", valid(call.started)))
        });
        expired.refuse(Code::Unauthenticated);
        let stuck = Arc::new(std::sync::OnceLock::new());
        let stuck_at = stuck.clone();
        let token = Token::provider(move || {
            let at = stuck_at.get().copied().unwrap_or_else(Instant::now);
            async move { Ok::<_, String>(valid(at)) }
        });
        let client = stage.builder().token(token).connect().await.unwrap();
        let session = client.session("/a").await.unwrap();
        for _ in 0..3 {
            sleep(seconds(50)).await;
            client.put("/a", "v").ephemeral_in(&session).await.unwrap();
            assert_eq!(value(&client, "/a").await, "v");
        }

        stuck.set(Instant::now()).unwrap();
        let cause = session.lost().await;
        assert_eq!(cause.cause().map(|cause| cause.kind()), Some(ErrorKind::Unauthenticated));
        sleep(seconds(50)).await;
        let (put, get, list) = tokio::join!(client.put("/a", ""), client.get("/a"), client.list());
        for result in [put.map(drop), get.map(drop), list.map(drop)] {
            fails(result, ErrorKind::Unauthenticated, stage.proxy.address());
        }
    });
}

#[test]
fn a_provider_that_fails_is_asked_again_and_named_if_it_never_recovers() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let token =
            counting(|n| if n == 0 || n == 3 { Ok("t".into()) } else { Err("vault is down") });
        let client = stage.builder().token(token).connect().await.unwrap();
        client.put("/a", "v").await.unwrap();
        fails(client.get("/a").await, ErrorKind::Timeout, "token provider failed: vault is down");
    });
}

#[test]
fn a_token_file_is_read_again_when_it_changes() {
    simulate(0, async |network| {
        let (stage, folder) = (Stage::start(&network, 1).await, tempfile::tempdir().unwrap());
        let path = folder.path().join("token");
        let builder = stage.builder().token(Token::file(&path));
        fails(builder.clone().connect().await, ErrorKind::InvalidConfig, path.to_str().unwrap());
        std::fs::write(&path, "first\n").unwrap();
        let client = builder.connect().await.unwrap();
        client.get("/a").await.unwrap();

        // The file is empty for a moment, as while a tool rewrites it.
        std::fs::write(&path, "").unwrap();
        sleep(seconds(1)).await;
        let get = client.get("/a").into_future();
        sleep(millis(500)).await;
        std::fs::write(&path, "second\r\n").unwrap();
        get.await.unwrap();
        let reads = stage.proxy.calls(Method::Read).log();
        let tokens: Vec<_> = reads.iter().flat_map(|call| call.header("authorization")).collect();
        assert_eq!(tokens, ["Bearer first", "Bearer second"]);
    });
}
