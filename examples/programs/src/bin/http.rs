//! Unmodified hyper, as client and server, over a tokio stream: `http [ADDR]`.

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use immring::Config;
use immring::tokio::{Channel, Listener, Stream};
use immring_examples::{Result, address};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let config = Config::new();
    let (near, far) = match address() {
        None => Channel::pair(&config)?,
        Some(address) => {
            let listener = Listener::bind(address, &config)?;
            tokio::try_join!(Channel::connect(listener.local_addr(), &config), listener.accept())?
        }
    };
    let [near, far] = [near, far].map(|channel| TokioIo::new(Stream::new(channel)));

    let server =
        tokio::spawn(server::conn::http1::Builder::new().serve_connection(far, service_fn(echo)));
    let (mut requests, connection) = client::conn::http1::handshake(near).await?;
    let connection = tokio::spawn(connection);

    let upload: Bytes = (0..=u8::MAX).cycle().take(1 << 20).collect();
    let response =
        requests.send_request(Request::post("/").body(Full::new(upload.clone()))?).await?;
    let status = response.status();
    let download = response.into_body().collect().await?.to_bytes();
    println!("{status}: {} bytes came back, equal: {}", download.len(), download == upload);

    drop(requests);
    connection.await??;
    Ok(server.await??)
}

async fn echo(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    Ok(Response::new(Full::new(request.into_body().collect().await?.to_bytes())))
}
