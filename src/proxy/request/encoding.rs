//! Decoding a compressed request body, within the limits that hold for a plain one.

use std::io::{self, Cursor, Read};

use bytes::Bytes;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;

use crate::api::{ApiError, Code};
use crate::config::Server;
use crate::process::{Held, Resource};
use crate::proxy::abort::Abort;
use crate::proxy::header_lines::text;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
    Zstd,
}

/// RFC 9659 holds zstd in HTTP to a window of 8 MiB.
const ZSTD_WINDOW_LOG: u32 = 23;

/// The first guess at how much a body grows. The room is doubled from there.
const USUAL_RATIO: usize = 4;
const LEAST_ROOM: usize = 16 << 10;

impl Encoding {
    pub const ACCEPTED: &str = "gzip, deflate, zstd";

    /// `None` for a plain body.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let lines = headers.get_all(http::header::CONTENT_ENCODING).iter();
        let mut names = lines
            .flat_map(|line| text(line).split(','))
            .map(|name| name.trim().to_ascii_lowercase())
            .filter(|name| !name.is_empty() && name != "identity");
        match (names.next().as_deref(), names.next()) {
            (None, _) => Ok(None),
            (Some("gzip" | "x-gzip"), None) => Ok(Some(Self::Gzip)),
            (Some("deflate"), None) => Ok(Some(Self::Deflate)),
            (Some("zstd"), None) => Ok(Some(Self::Zstd)),
            _ => Err(Code::UnsupportedEncoding.because(format!(
                "This Content-Encoding is not supported. Send a plain body, or use one of: {}.",
                Self::ACCEPTED
            ))),
        }
    }

    /// `memory` counts the compressed body before, and the decoded one after.
    pub async fn decode(self, body: Bytes, memory: &mut Held, server: &Server) -> Result<Bytes, Abort> {
        let held = memory.amount();
        memory.set(0);
        let mut scratch = memory.sibling(Resource::Memory).with(held);
        let most = (server.max_body.0 as usize).min(memory.budget().limit(Resource::Memory) / 2);
        let mut room = (USUAL_RATIO * body.len()).max(LEAST_ROOM).min(most);
        let mut decoder = self.decoder(body).map_err(|_| Abort::Internal)?;
        let mut plain = Vec::new();
        loop {
            memory.claim(room).await?;
            if matches!(self, Self::Zstd) {
                scratch.set(held + room.min(1 << ZSTD_WINDOW_LOG));
            }
            // On another thread, so that it holds up no stream. A byte beyond the room shows that there is more.
            let fill = tokio::task::spawn_blocking(move || {
                let wanted = room + 1 - plain.len();
                plain.reserve_exact(wanted);
                decoder.by_ref().take(wanted as u64).read_to_end(&mut plain)?;
                io::Result::Ok((decoder, plain))
            });
            (decoder, plain) =
                fill.await.map_err(|_| Abort::Internal)?.map_err(|error| self.invalid(&error))?;
            if plain.len() <= room {
                plain.shrink_to_fit();
                memory.set(plain.len());
                return Ok(plain.into());
            }
            if room == most {
                return Err(self.too_large(most, server).into());
            }
            room = (2 * room).min(most);
        }
    }

    fn decoder(self, body: Bytes) -> io::Result<Box<dyn Read + Send>> {
        // HTTP's deflate has zlib's header, which some clients leave out.
        let has_zlib_header = matches!(body[..], [method, flags, ..] if method & 15 == 8 && u16::from_be_bytes([method, flags]) % 31 == 0);
        let input = Cursor::new(body);
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(input)),
            Self::Deflate if has_zlib_header => Box::new(ZlibDecoder::new(input)),
            Self::Deflate => Box::new(DeflateDecoder::new(input)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Zstd => "zstd",
        }
    }

    fn invalid(self, error: &io::Error) -> ApiError {
        let name = self.name();
        Code::InvalidRequest
            .because(format!("The request body is not the {name} that Content-Encoding says: {error}."))
    }

    fn too_large(self, most: usize, server: &Server) -> ApiError {
        let limit = if most as u64 == server.max_body.0 { "max_body" } else { "half of max_memory" };
        let name = self.name();
        Code::BodyTooLarge
            .because(format!("The {name} request body inflates past the limit of {most} bytes ({limit})."))
    }
}
