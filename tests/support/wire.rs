//! Just enough HTTP/1.1 for servers that have to misbehave on purpose.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    thread::JoinHandle,
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use percent_encoding::percent_decode_str;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::oneshot,
};

/// A listener on a thread of its own.
pub struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start<F>(serve: impl Fn(Connection) -> F + Send + 'static) -> Self
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        // Both ends of a thousand connections may be in this process.
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|current| current < 16_384) {
            let current = Some(limit.maximum.unwrap_or(u64::MAX).min(16_384));
            let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
        }
        let (stop, stopped) = oneshot::channel();
        let (bound, address) = std::sync::mpsc::channel();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async move {
                let socket = TcpSocket::new_v4().unwrap();
                socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
                let listener = socket.listen(4096).unwrap();
                bound.send(listener.local_addr().unwrap()).unwrap();
                tokio::spawn(async move {
                    loop {
                        match listener.accept().await {
                            Ok((stream, _)) => drop(tokio::spawn(serve(Connection::new(stream)))),
                            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                        }
                    }
                });
                let _ = stopped.await;
            });
        });
        Self { address: address.recv().unwrap(), running: Some((stop, thread)) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// The first line and headers of a request or a response.
pub struct Head {
    /// As they came, with the blank line.
    pub raw: Bytes,
    /// Method and target, or version and status.
    pub words: [String; 2],
    headers: Vec<(String, String)>,
}

impl Head {
    fn parse(raw: Bytes) -> Self {
        let text = String::from_utf8_lossy(&raw).into_owned();
        let mut lines = text.lines();
        let mut words = lines.next().unwrap_or_default().split(' ');
        let words = [(); 2].map(|()| words.next().unwrap_or_default().to_owned());
        let headers = (lines.filter_map(|line| line.split_once(':')))
            .map(|(name, value)| (name.to_ascii_lowercase(), value.trim().to_owned()))
            .collect();
        Self { raw, words, headers }
    }

    pub fn method(&self) -> &str {
        &self.words[0]
    }

    /// `name` is in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub fn query(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.words[1].split_once('?')?.1.as_bytes());
        pairs.find(|(found, _)| found == name).map(|(_, value)| value.into_owned())
    }

    /// The path's first name and the rest of it, decoded.
    pub fn bucket_and_key(&self) -> (String, String) {
        let path = self.words[1].split('?').next().unwrap_or_default();
        let path = percent_decode_str(path.strip_prefix('/').unwrap_or(path)).decode_utf8_lossy();
        let (bucket, key) = path.split_once('/').unwrap_or((&path, ""));
        (bucket.to_owned(), key.to_owned())
    }

    pub fn is_listing(&self) -> bool {
        self.query("list-type").is_some() || self.query("comp").is_some_and(|comp| comp == "list")
    }
}

pub struct Connection {
    stream: TcpStream,
    buffer: BytesMut,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, buffer: BytesMut::new() }
    }

    pub async fn head(&mut self) -> io::Result<Head> {
        let raw = self.through(b"\r\n\r\n").await?;
        Ok(Head::parse(raw))
    }

    /// The body that follows `head`, as it came: a chunked one keeps its framing.
    pub async fn body(&mut self, head: &Head) -> io::Result<Bytes> {
        if head.header("transfer-encoding").is_none() {
            let length = head.header("content-length").and_then(|length| length.parse().ok());
            return self.exactly(length.unwrap_or(0)).await;
        }
        let mut body = Vec::new();
        loop {
            let line = self.through(b"\r\n").await?;
            let length = usize::from_str_radix(String::from_utf8_lossy(&line).trim(), 16);
            let length = length.map_err(io::Error::other)?;
            body.extend_from_slice(&line);
            body.extend_from_slice(&self.exactly(length + 2).await?);
            if length == 0 {
                return Ok(body.into());
            }
        }
    }

    /// Sends both in one write where they fit.
    pub async fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<()> {
        self.stream.write_all_buf(&mut Buf::chain(head, body)).await
    }

    /// Waits for `event`, and fails if the peer leaves first, so that its socket is freed.
    pub async fn wait(&mut self, event: impl Future) -> io::Result<()> {
        tokio::pin!(event);
        loop {
            tokio::select! {
                _ = &mut event => return Ok(()),
                more = self.fill() => more?,
            }
        }
    }

    async fn through(&mut self, end: &[u8]) -> io::Result<Bytes> {
        loop {
            match self.buffer.windows(end.len()).position(|window| window == end) {
                Some(at) => return self.exactly(at + end.len()).await,
                None if self.buffer.len() > 1 << 16 => {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                None => self.fill().await?,
            }
        }
    }

    async fn exactly(&mut self, length: usize) -> io::Result<Bytes> {
        while self.buffer.len() < length {
            self.buffer.reserve((length - self.buffer.len()).min(64 << 20));
            self.fill().await?;
        }
        let bytes = self.buffer.split_to(length).freeze();
        if self.buffer.is_empty() {
            // An idle connection should not hold on to a large body's allocation.
            self.buffer = BytesMut::new();
        }
        Ok(bytes)
    }

    async fn fill(&mut self) -> io::Result<()> {
        if self.buffer.len() == self.buffer.capacity() {
            self.buffer.reserve(4096);
        }
        match self.stream.read_buf(&mut self.buffer).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    /// An error as object stores spell it.
    pub fn error(status: u16, code: &str, detail: &str) -> Self {
        Self::new(status, format!("<Error><Code>{code}</Code><Message>{detail}</Message></Error>"))
    }

    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub async fn send(&self, request: &Head, to: &mut Connection) -> io::Result<()> {
        let mut head =
            format!("HTTP/1.1 {} -\r\nContent-Length: {}\r\n", self.status, self.body.len());
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += "\r\n";
        to.send(head.as_bytes(), if request.method() == "HEAD" { &[] } else { &self.body }).await
    }
}
