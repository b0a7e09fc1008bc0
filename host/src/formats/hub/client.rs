//! Requests to the hub. No address and none of a server's words reach a message, because either may hold a secret.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::{Method, StatusCode, Url};

use super::Repository;
use super::environment::{self, variable};
use super::name::is_word;
use super::retry::{self, Background};
use crate::types::{Error, Level, Observer, Result};

const ATTEMPTS: u32 = 5;
/// The pause after the first failure, which doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long a server may stay silent.
const USUAL_TIMEOUT_SECONDS: u32 = 30;
const MOST_REDIRECTS: u32 = 10;
const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// Why one attempt failed.
pub enum Failure {
    /// Another attempt may succeed, perhaps after a pause that the server asks for.
    Transient {
        why: String,
        pause: Option<Duration>,
    },
    Final(Error),
}

impl Failure {
    pub fn transient(why: String) -> Self {
        Self::Transient { why, pause: None }
    }

    /// Keeps only the innermost cause of an error, which has no address in it.
    pub fn of_network(error: &(dyn std::error::Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        let words = cause.map(ToString::to_string).filter(|words| !words.contains("://"));
        Self::transient(words.unwrap_or("the connection failed".into()))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// A file that the hub has.
pub struct Remote {
    pub name: String,
    pub commit: String,
    /// The file's ETag, which is a hash of its bytes and names its blob in the cache.
    pub tag: String,
    pub bytes: Option<u64>,
}

pub struct Client<'a> {
    pub repository: &'a Repository,
    pub observer: &'a dyn Observer,
    /// How often a request is tried without any progress.
    pub attempts: u32,
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
}

/// The token that `huggingface_hub` would send.
fn find_token() -> Option<String> {
    let saved = || {
        let path = environment::path("HF_TOKEN_PATH").or_else(|| Some(environment::home()?.join("token")))?;
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    match environment::is_on(NO_TOKEN) {
        true => None,
        false => variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved),
    }
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a Repository, observer: &'a dyn Observer) -> Result<Self> {
        let endpoint = Url::parse(&variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| repository.unavailable("HF_ENDPOINT is no http(s) address; mend it"))?;
        let token = find_token();
        if token.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(repository.unavailable("the token has characters that no token has; set HF_TOKEN again"));
        }
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("tb-prune/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT_SECONDS).into()))
            .build()
            .map_err(|_| repository.unavailable("no certificates were found; install some, or set SSL_CERT_FILE"))?;
        Ok(Self { repository, observer, attempts: ATTEMPTS, http, endpoint, token })
    }

    /// Repeats an attempt while its failure is transient. `received` is the most bytes that any attempt has brought,
    /// and the count of failures starts again whenever it grows.
    pub fn retry<T>(
        &self,
        file: &str,
        received: &Cell<u64>,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let before = received.get();
            let (why, requested) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient { why, pause }) => (why, pause),
            };
            failures = if received.get() > before { 1 } else { failures + 1 };
            if failures >= self.attempts {
                let times = if failures > 1 { format!(" {failures} times") } else { String::new() };
                return Err(self.repository.unavailable(format_args!(
                    "{file} failed{times} ({why}); check the network and HF_ENDPOINT, and run this again"
                )));
            }
            let pause = requested.unwrap_or(FIRST_PAUSE * (1 << (failures - 1)));
            let when = if pause.as_secs() > 0 { format!(" in {} s", pause.as_secs()) } else { String::new() };
            self.observer.say(Level::Info, format!("{file}: {why}; trying again{when}"));
            retry::pause(pause, self.observer)?;
        }
    }

    /// Asks for a file's commit, ETag and size. Returns `None` if the repository has no such file.
    pub fn look_up(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        self.observer.stop_if_cancelled()?;
        let chain = self.retry(name, &Cell::new(0), || self.follow(Method::HEAD, revision, name, None))?;
        let first = |key: &str| chain.iter().find_map(|response| header(response, key));
        let last = |key: &str| header(chain.last()?, key);
        if chain.last().is_some_and(|response| response.status() == StatusCode::NOT_FOUND) {
            return Ok(None);
        }
        let tag = first("x-linked-etag").or(last("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let names = first("x-repo-commit").zip(tag).filter(|(commit, tag)| is_word(commit) && is_word(tag));
        let (commit, tag) = names.ok_or_else(|| {
            self.repository.unavailable("the server does not answer as a hub does; check HF_ENDPOINT")
        })?;
        let bytes = first("x-linked-size").or(last("content-length")).and_then(|bytes| bytes.parse().ok());
        Ok(Some(Remote { name: name.into(), commit: commit.into(), tag: tag.into(), bytes }))
    }

    /// Requests a file, or a range of its bytes such as `100-`. A server that ignores the range answers 200, not 206.
    pub fn open(&self, file: &Remote, range: Option<&str>) -> Result<Response, Failure> {
        let response = self.follow(Method::GET, &file.commit, &file.name, range)?.pop();
        let gone = || self.repository.unavailable(format_args!("its {} has gone; run this again", file.name));
        Ok(response.filter(|response| response.status().is_success()).ok_or_else(gone)?)
    }

    /// Follows redirects, and returns every response on the way. The last is the file, or a 404.
    fn follow(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        range: Option<&str>,
    ) -> Result<Vec<Response>, Failure> {
        let (mut url, mut chain) = (self.endpoint.clone(), Vec::new());
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(self.repository.is_dataset.then_some("datasets"));
            path.extend(self.repository.id.split('/').chain(["resolve", revision]).chain(name.split('/')));
        }
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(method.clone(), &url, range)?;
            let next = header(&response, "location").filter(|_| response.status().is_redirection());
            let next = next.and_then(|location| url.join(location).ok());
            // The hub describes a large file itself, and then points to its store.
            let is_described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if next.is_none() {
                self.check_status(&response)?;
            }
            chain.push(response);
            let Some(next) = next.filter(|_| !is_described) else { return Ok(chain) };
            url = next;
        }
        Err(self.repository.unavailable("the server redirects without end; check HF_ENDPOINT").into())
    }

    /// Secrets go to the endpoint alone, and not to where it points.
    fn send(&self, method: Method, url: &Url, range: Option<&str>) -> Result<Response, Failure> {
        let (mut url, is_endpoint) = (url.clone(), url.origin() == self.endpoint.origin());
        let has_login = !self.endpoint.username().is_empty();
        if is_endpoint {
            url.set_username(self.endpoint.username()).and_then(|()| url.set_password(self.endpoint.password())).ok();
        }
        let mut request = self.http.request(method, url).header("accept-encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| is_endpoint && !has_login) {
            request = request.bearer_auth(token);
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={range}"));
        }
        let response = Background::start(std::iter::once_with(|| request.send())).next(self.observer)?;
        let response = response.ok_or_else(|| Failure::transient("the request was lost".into()))?;
        response.map_err(|error| Failure::of_network(&error.without_url()))
    }

    /// Fails unless a response is a file, or says that there is no such file.
    fn check_status(&self, response: &Response) -> Result<(), Failure> {
        let access = match self.token {
            Some(_) => "see that the token in HF_TOKEN is valid and may read it",
            None if environment::is_on(NO_TOKEN) => &format!("unset {NO_TOKEN}"),
            None => "set HF_TOKEN",
        };
        let why = match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => format!("it is gated; accept its terms on its page, and {access}"),
            (_, Some("RevisionNotFound")) => format!("it has no revision {}; check that", self.repository.revision),
            (401 | 403, _) | (_, Some("RepoNotFound")) => {
                format!("it does not exist, or is private; check the name, or {access}")
            }
            (200 | 206 | 404, _) => return Ok(()),
            (status @ (408 | 429 | 500..), _) => {
                let why = format!("the server answered {status}");
                return Err(Failure::Transient { why, pause: retry::requested_pause(response) });
            }
            (status, _) => format!("the server answered {status}; check HF_ENDPOINT"),
        };
        Err(self.repository.unavailable(why).into())
    }
}
