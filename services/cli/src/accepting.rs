//! Serves the connections to a port, a bounded number at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// After a failed accept, which means that descriptors have run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Past `limit` connections, further ones wait to be accepted.
pub async fn accept<Serving>(listener: TcpListener, limit: usize, serve: impl Fn(TcpStream) -> Serving)
where
    Serving: Future + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(limit));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let serving = serve(socket);
        tokio::spawn(async move {
            let _permit = permit;
            serving.await;
        });
    }
}
