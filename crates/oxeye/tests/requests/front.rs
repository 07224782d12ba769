//! A relay of HTTP/2 frames between a client and its stage, for faults below the level of calls.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use oxeye::ClientBuilder;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use crate::support::{Stage, seconds};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const GOAWAY: u8 = 7;
const END_STREAM_AND_HEADERS: u8 = 5;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;
const CANCEL: u32 = 8;

#[derive(Clone, Default)]
pub(crate) struct Front {
    /// Acts as nginx does with this `client_max_body_size`.
    pub(crate) body_limit: Option<usize>,
    /// Bytes a second in each direction. What cannot pass yet waits in a queue without a limit.
    pub(crate) rate: Option<u32>,
    /// What happens, once, in place of the next request's first bytes.
    pub(crate) rebuff: Arc<Mutex<Option<Rebuff>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rebuff {
    RefusedStream,
    /// A GOAWAY that leaves the call out.
    GoAwayBefore,
    /// A GOAWAY that takes the call in, and then the connection's end.
    GoAwayAfter,
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

/// How many bytes each call has sent, and whether its response has begun.
type Calls = Mutex<BTreeMap<u32, (usize, bool)>>;

impl Front {
    /// A client whose connections pass through this front.
    pub(crate) fn builder(&self, stage: &Stage) -> ClientBuilder {
        let (front, connect) = (self.clone(), stage.network.connector());
        stage.builder().connector(move |address| {
            let (front, server) = (front.clone(), connect(address));
            async move {
                let (near, far) = tokio::io::duplex(1 << 16);
                tokio::spawn(front.relay(far, server.await?));
                Ok(near)
            }
        })
    }

    async fn relay(
        self,
        client: impl AsyncRead + AsyncWrite + Send + 'static,
        server: impl AsyncRead + AsyncWrite + Send + 'static,
    ) -> io::Result<()> {
        let ((mut requests, down), (mut responses, up)) =
            (tokio::io::split(client), tokio::io::split(server));
        let (down, up, calls) = (self.queue(down), self.queue(up), Calls::default());
        let upwards = async {
            let mut preface = vec![0; 24];
            requests.read_exact(&mut preface).await?;
            let _ = up.send(preface);
            while self.request(Frame::read(&mut requests).await?, &calls, &up, &down) {}
            Ok(())
        };
        let downwards = async {
            loop {
                let mut frame = Frame::read(&mut responses).await?;
                if frame.kind == HEADERS && self.body_limit.is_some() {
                    calls.lock().unwrap().entry(frame.stream).or_default().1 = true;
                    frame.payload.extend(b"\0\x06server\x05nginx");
                }
                frame.send(&down);
            }
        };
        tokio::select! { biased; ended = upwards => ended, ended = downwards => ended }
    }

    /// Passes a frame of the client on, or does not. It returns whether the connection goes on.
    fn request(&self, frame: Frame, calls: &Calls, up: &Queue, down: &Queue) -> bool {
        if frame.kind != DATA {
            frame.send(up);
            return true;
        }
        let (stream, mut calls) = (frame.stream, calls.lock().unwrap());
        let (sent, responded) = calls.entry(stream).or_default();
        let reset = |code: u32| Frame::new(RST_STREAM, 0, stream, code.to_be_bytes());
        let go_away = |last: u32| Frame::new(GOAWAY, 0, 0, [last.to_be_bytes(), [0; 4]].concat());
        let (rebuff, limit) =
            (self.rebuff.lock().unwrap().take(), self.body_limit.unwrap_or(usize::MAX));
        let was_refused = *sent > limit;
        *sent += frame.payload.len();
        let answer = match rebuff {
            _ if was_refused => return true,
            Some(Rebuff::RefusedStream) => reset(REFUSED_STREAM),
            Some(Rebuff::GoAwayBefore) => go_away(stream - 2),
            Some(Rebuff::GoAwayAfter) => go_away(stream),
            None if *sent > limit && *responded => reset(INTERNAL_ERROR),
            None if *sent > limit => {
                Frame::new(HEADERS, END_STREAM_AND_HEADERS, stream, *b"\x08\x03413")
            }
            None => {
                frame.send(up);
                return true;
            }
        };
        answer.send(down);
        reset(CANCEL).send(up);
        rebuff != Some(Rebuff::GoAwayAfter)
    }

    fn queue(&self, mut sink: impl AsyncWrite + Send + Unpin + 'static) -> Queue {
        let ((queue, mut waiting), rate) = (unbounded_channel::<Vec<u8>>(), self.rate);
        tokio::spawn(async move {
            while let Some(bytes) = waiting.recv().await {
                for packet in bytes.chunks(rate.map_or(usize::MAX, |rate| rate as usize / 10)) {
                    if let Some(rate) = rate {
                        sleep(seconds(packet.len() as u64) / rate).await;
                    }
                    sink.write_all(packet).await?;
                }
            }
            sink.shutdown().await
        });
        queue
    }
}

type Queue = UnboundedSender<Vec<u8>>;

impl Frame {
    fn new(kind: u8, flags: u8, stream: u32, payload: impl Into<Vec<u8>>) -> Self {
        Self { kind, flags, stream, payload: payload.into() }
    }

    async fn read(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let (head, flags, stream) =
            (source.read_u32().await?, source.read_u8().await?, source.read_u32().await?);
        let mut payload = vec![0; head as usize >> 8];
        source.read_exact(&mut payload).await?;
        Ok(Self::new(head as u8, flags, stream, payload))
    }

    fn send(self, queue: &Queue) {
        let head = (self.payload.len() as u32) << 8 | u32::from(self.kind);
        let parts =
            [&head.to_be_bytes()[..], &[self.flags], &self.stream.to_be_bytes(), &self.payload];
        let _ = queue.send(parts.concat());
    }
}
