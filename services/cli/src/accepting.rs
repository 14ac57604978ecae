//! Serves the connections to a port, a bounded number at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// After a failed accept, which means that descriptors have run out.
const PAUSE: Duration = Duration::from_millis(100);

/// Past `most` connections, further ones wait to be accepted.
pub async fn accept<Serving>(listener: TcpListener, most: usize, serve: impl Fn(TcpStream) -> Serving)
where
    Serving: Future + Send + 'static,
{
    let places = Arc::new(Semaphore::new(most));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE).await;
            continue;
        };
        let serving = serve(socket);
        tokio::spawn(async move {
            let _place = place;
            serving.await;
        });
    }
}
