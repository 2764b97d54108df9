//! A server that answers as a test says, and remembers what it was asked.

use std::sync::{Arc, Mutex};

use super::wire::Server;
pub use super::wire::{Head, Reply};

pub struct Service {
    server: Server,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Service {
    pub fn start(answer: impl FnMut(&Head) -> Reply + Send + 'static) -> Self {
        let (asked, answer) = (Arc::<Mutex<Vec<String>>>::default(), Arc::new(Mutex::new(answer)));
        let noted = asked.clone();
        let server = Server::start(move |mut client| {
            let (asked, answer) = (noted.clone(), answer.clone());
            async move {
                loop {
                    let head = client.head().await?;
                    let whole = [head.raw.clone(), client.body(&head).await?].concat();
                    asked.lock().unwrap().push(String::from_utf8_lossy(&whole).into());
                    let reply = (answer.lock().unwrap())(&head);
                    reply.send(&head, &mut client).await?;
                }
            }
        });
        Self { server, asked }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.server.address)
    }

    /// How many requests so far have held this text, in their heads or bodies.
    pub fn asked(&self, text: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|request| request.contains(text)).count()
    }
}

/// `bytes`, or the range of them that is asked for.
pub fn ranged(request: &Head, bytes: &[u8]) -> Reply {
    let range = request.header("range").and_then(|range| range[6..].split_once('-'));
    match range.map(|(a, b)| [a, b].map(|n| n.parse::<usize>().unwrap())) {
        None => Reply::new(200, bytes.to_vec()),
        Some([_, last]) if last >= bytes.len() => Reply::new(416, ""),
        Some([first, last]) => Reply::new(206, bytes[first..=last].to_vec())
            .with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len())),
    }
}
