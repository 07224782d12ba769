//! Bearer tokens.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderValue;
use oxeye_proto::latest;
use tokio::time::{Instant, timeout_at};

use super::file;
use crate::runtime::{BoxFuture, lock};
use crate::types::{Error, ErrorKind, Result, impl_debug};

/// How long a token file's content is used before the file is read again.
const FILE_REFRESH: Duration = Duration::from_secs(1);
/// How long a blocking provider may take before the last token is used instead.
const PROVIDER_GRACE: Duration = Duration::from_millis(250);
const MAX_TOKEN_BYTES: usize = 64 << 10;

/// Where the token for each call comes from. It never shows in a log, an error or `Debug` output.
///
/// Blank space around a token and a byte-order mark are dropped. The limit is 64 KiB.
///
/// ```
/// use oxeye::Token;
///
/// let from_file = Token::file("/var/run/secrets/oxia/token");
/// let fetched = Token::provider(|| async { Ok::<_, std::io::Error>("eyJhbGciOi".to_owned()) });
/// let builder = oxeye::Client::builder("tls://oxia.example:6648").token(fetched);
/// ```
#[derive(Clone)]
pub struct Token(Arc<Source>);

enum Source {
    Fixed(Result<HeaderValue>),
    File { path: PathBuf, read: Mutex<Option<(Instant, HeaderValue)>> },
    Provider(Box<dyn Fn() -> BoxFuture<Result<String, String>> + Send + Sync>),
    Blocking(Arc<BlockingProvider>),
}

type BlockingProvider = dyn Fn() -> Result<String, String> + Send + Sync;

/// What a blocking provider has told one pool. A token outlives runtimes and forks, and this must not.
#[derive(Default)]
pub(super) struct Provided {
    /// When the call began that is running.
    asked_at: Option<Instant>,
    last: Option<Result<HeaderValue>>,
    last_good: Option<HeaderValue>,
}

async fn ask(
    provider: &Arc<BlockingProvider>,
    state: &latest::Sender<Provided>,
) -> Result<HeaderValue> {
    let now = Instant::now();
    if state.send_if_modified(|it| it.asked_at.is_none() && it.asked_at.replace(now).is_none()) {
        let (provider, state) = (provider.clone(), state.clone());
        tokio::task::spawn_blocking(move || {
            let token = catch_unwind(AssertUnwindSafe(&*provider));
            let last = provided(token.unwrap_or_else(|_| Err("it panicked".into())));
            let last_good = last.clone().ok().or_else(|| state.borrow().last_good.clone());
            state.send_replace(Provided { asked_at: None, last: Some(last), last_good });
        });
    }
    let mut state = state.subscribe();
    let asked_at = state.borrow().asked_at;
    let last_good = state.borrow().last_good.clone();
    let answer = state
        .find(|it| it.last.clone().filter(|_| it.asked_at.is_none() || it.asked_at != asked_at));
    let answer = match asked_at.zip(last_good) {
        Some((at, token)) => {
            timeout_at(at + PROVIDER_GRACE, answer).await.unwrap_or(Some(Ok(token)))
        }
        None => answer.await,
    };
    answer.unwrap_or_else(|| Err(Error::forked()))
}

impl Token {
    /// Always this token.
    pub fn fixed(token: impl AsRef<str>) -> Self {
        Self(Arc::new(Source::Fixed(header(token.as_ref()))))
    }

    /// The content of a file. A change is noticed within a second.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Source::File { path: path.into(), read: Mutex::default() }))
    }

    /// Asks `provider` for each attempt of each call, so it should cache. If it fails, the attempt
    /// is retried like one that found no server.
    pub fn provider<F, Fut, E>(provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<String, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self(Arc::new(Source::Provider(Box::new(move || {
            let token = provider();
            Box::pin(async { token.await.map_err(|error| error.to_string()) })
        }))))
    }

    /// Like [`provider`](Self::provider), for a function that may block, as on an interpreter's
    /// lock. It runs on another thread than the client's tasks, one call at a time. While it takes
    /// longer than 250 ms, calls go out with its last token, so it cannot hold up a heartbeat.
    pub fn blocking_provider<E: fmt::Display>(
        provider: impl Fn() -> Result<String, E> + Send + Sync + 'static,
    ) -> Self {
        let provider = move || provider().map_err(|error| error.to_string());
        Self(Arc::new(Source::Blocking(Arc::new(provider))))
    }

    /// Reports a token that can never work, before anything is dialled.
    pub(super) fn validate(&self) -> Result<()> {
        match &*self.0 {
            Source::Fixed(header) => header.clone().map(drop),
            Source::File { path, .. } => from_file(path, file::read(path)).map(drop),
            Source::Provider(_) | Source::Blocking(_) => Ok(()),
        }
    }

    /// The value of the `authorization` header.
    pub(super) async fn header(&self, state: &latest::Sender<Provided>) -> Result<HeaderValue> {
        match &*self.0 {
            Source::Fixed(header) => header.clone(),
            Source::File { path, read } => {
                let recent = lock(read).clone().filter(|(at, _)| at.elapsed() < FILE_REFRESH);
                if let Some((_, header)) = recent {
                    return Ok(header);
                }
                // The file is missing or empty for a moment while some tools replace it.
                let owned = path.clone();
                let content = tokio::task::spawn_blocking(move || file::read(&owned)).await;
                let header = from_file(path, content.unwrap_or_else(|error| Err(error.into())))
                    .map_err(|error| Error::unavailable(error.message()))?;
                *lock(read) = Some((Instant::now(), header.clone()));
                Ok(header)
            }
            Source::Provider(provider) => provided(provider().await),
            Source::Blocking(provider) => ask(provider, state).await,
        }
    }
}

fn provided(token: Result<String, String>) -> Result<HeaderValue> {
    let failed = |why| Error::unavailable(format_args!("the token provider failed: {why}"));
    header(&token.map_err(failed)?)
        .map_err(|it| Error::new(ErrorKind::Unauthenticated, it.message()))
}

/// Takes the token of `header` out of `error`, in case the server has quoted it.
pub(super) fn redact(error: Error, header: &HeaderValue) -> Error {
    // A shorter one is no secret, and would be found in ordinary words.
    const SHORTEST: usize = 8;
    let token = header.to_str().ok().and_then(|header| header.strip_prefix("Bearer "));
    token.filter(|token| token.len() >= SHORTEST).into_iter().fold(error, Error::without_token)
}

fn from_file(path: &Path, content: std::io::Result<String>) -> Result<HeaderValue> {
    content.map_err(Error::config).and_then(|token| header(&token)).map_err(|error| {
        Error::config(format_args!("cannot use the token file {}: {error}", path.display()))
    })
}

fn header(token: &str) -> Result<HeaderValue> {
    let token = file::without_bom(token).trim();
    let problem = match token.len() {
        0 => "the token is empty",
        length if length > MAX_TOKEN_BYTES => "the token is longer than 64 KiB",
        _ if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            "a token is one word of printable ASCII, on one line and without `Bearer`"
        }
        _ => {
            let mut header =
                HeaderValue::try_from(format!("Bearer {token}")).map_err(Error::config)?;
            header.set_sensitive(true);
            return Ok(header);
        }
    };
    Err(Error::config(problem))
}

impl_debug!(Token);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_as_people_save_it_is_the_clean_one() {
        for text in ["abc", "abc\n", "\u{feff}abc\r\n", "\r\n abc \r\n\r\n"] {
            assert_eq!(header(text).unwrap(), "Bearer abc");
        }
    }

    #[test]
    fn the_header_hides_its_token() {
        assert!(!format!("{:?}", header("secret").unwrap()).contains("secret"));
    }

    #[test]
    fn a_malformed_token_is_refused_without_being_quoted() {
        for text in ["", "secret\nsecret", "Bearer secret", "secrét"] {
            assert!(!header(text).unwrap_err().to_string().contains("secr"));
        }
    }
}
