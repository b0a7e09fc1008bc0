//! Requests to the hub. No address and none of a server's words reach a message, because either may hold a secret.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs};

use reqwest::blocking::Response;
use reqwest::{Method, StatusCode, Url};

use super::name::is_word;
use super::{Repository, cache};
use crate::types::{Error, Level, Observer, Result};

const ATTEMPTS: u32 = 5;
/// It doubles with each attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// For a server to say anything.
const USUAL_PATIENCE_SECONDS: u32 = 30;
const MOST_REDIRECTS: u32 = 10;

/// Why one attempt failed.
pub enum Failure {
    /// Another may succeed, perhaps after a pause that the server asks for.
    Passing(String, Option<Duration>),
    Final(Error),
}

impl Failure {
    /// Only the innermost cause, which has no address in it.
    pub fn of_network(error: &(dyn std::error::Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        let words = cause.map(ToString::to_string).filter(|words| !words.contains("://"));
        Self::Passing(words.unwrap_or("the connection failed".into()), None)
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
    /// A hash of its bytes.
    pub tag: String,
    pub bytes: Option<u64>,
}

pub struct Client<'a> {
    pub repository: &'a Repository,
    pub observer: &'a dyn Observer,
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a Repository, observer: &'a dyn Observer) -> Result<Self> {
        let endpoint = Url::parse(&variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| repository.unavailable("HF_ENDPOINT is no http(s) address; mend it"))?;
        let saved = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(cache::home()?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| Some(fs::read_to_string(saved()?).ok()?.trim().into()));
        if token.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(repository.unavailable("the token has characters that no token has; set HF_TOKEN again"));
        }
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("tb-prune/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(Duration::from_secs(patience.unwrap_or(USUAL_PATIENCE_SECONDS).into()))
            .build()
            .map_err(|_| repository.unavailable("no certificates were found; install some, or set SSL_CERT_FILE"))?;
        Ok(Self { repository, observer, http, endpoint, token: token.filter(|token| !token.is_empty()) })
    }

    /// Repeats an attempt while its failure may pass.
    pub fn persist<T>(&self, file: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut failures = 0;
        loop {
            let (why, asked) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(why, asked)) => (why, asked),
            };
            let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE);
            failures += 1;
            if failures == ATTEMPTS {
                return Err(self.repository.unavailable(format_args!(
                    "{file} failed {ATTEMPTS} times ({why}); check the network and HF_ENDPOINT, and run this again"
                )));
            }
            self.observer.say(Level::Info, format!("{file}: {why}; trying again"));
            self.pause(pause)?;
        }
    }

    /// Waits, unless the job is cancelled.
    pub fn pause(&self, length: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = length.checked_sub(start.elapsed()) {
            self.observer.stop_if_cancelled()?;
            std::thread::sleep(left.min(Duration::from_millis(100)));
        }
        Ok(())
    }

    /// `None` if the repository has no such file.
    pub fn look_up(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        self.observer.stop_if_cancelled()?;
        let chain = self.persist(name, || self.follow(Method::HEAD, revision, name, 0))?;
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

    /// A file's bytes, from `start` on if the status is 206.
    pub fn open(&self, file: &Remote, start: u64) -> Result<Response, Failure> {
        let response = self.follow(Method::GET, &file.commit, &file.name, start)?.pop();
        let gone = || self.repository.unavailable(format_args!("its {} has gone; run this again", file.name));
        Ok(response.filter(|response| response.status().is_success()).ok_or_else(gone)?)
    }

    /// Each response on the way to a file, or to the news that there is none.
    fn follow(&self, method: Method, revision: &str, name: &str, start: u64) -> Result<Vec<Response>, Failure> {
        let (mut url, mut chain) = (self.endpoint.clone(), Vec::new());
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(self.repository.is_dataset.then_some("datasets"));
            path.extend(self.repository.id.split('/').chain(["resolve", revision]).chain(name.split('/')));
        }
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(method.clone(), &url, start)?;
            let next = header(&response, "location").filter(|_| response.status().is_redirection());
            let next = next.and_then(|location| url.join(location).ok());
            // The hub describes a large file itself, and then points to its store.
            let is_described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if next.is_none() {
                self.judge(&response)?;
            }
            chain.push(response);
            let Some(next) = next.filter(|_| !is_described) else { return Ok(chain) };
            url = next;
        }
        Err(self.repository.unavailable("the server redirects without end; check HF_ENDPOINT").into())
    }

    /// Secrets go to the endpoint alone, and not to where it points.
    fn send(&self, method: Method, url: &Url, start: u64) -> Result<Response, Failure> {
        let (mut url, is_endpoint) = (url.clone(), url.origin() == self.endpoint.origin());
        let has_login = !self.endpoint.username().is_empty();
        if is_endpoint {
            url.set_username(self.endpoint.username()).and_then(|()| url.set_password(self.endpoint.password())).ok();
        }
        let mut request = self.http.request(method, url).header("accept-encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| is_endpoint && !has_login) {
            request = request.bearer_auth(token);
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        request.send().map_err(|error| Failure::of_network(&error.without_url()))
    }

    /// Passes a file, and the absence of one.
    fn judge(&self, response: &Response) -> Result<(), Failure> {
        let access = match self.token {
            Some(_) => "see that the token in HF_TOKEN is valid and may read it",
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
                let asked = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
                return Err(Failure::Passing(format!("the server answered {status}"), asked.map(Duration::from_secs)));
            }
            (status, _) => format!("the server answered {status}; check HF_ENDPOINT"),
        };
        Err(self.repository.unavailable(why).into())
    }
}
