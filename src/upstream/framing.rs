//! Where an HTTP/1.1 response body ends. No I/O.

use std::io;

use bytes::{Buf, BytesMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// This many bytes are still to come.
    Length(u64),
    UntilClose,
    ChunkSize,
    /// This many bytes of a chunk are still to come, then its CRLF.
    Chunk(u64),
    Trailers,
    Done,
}

/// The longest chunk-size or trailer line.
const MAX_LINE: usize = 8 << 10;

impl Framing {
    /// Takes from `input` all the body that it holds, and hands it to `body`.
    pub fn decode(&mut self, input: &mut BytesMut, mut body: impl FnMut(&[u8])) -> io::Result<()> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed chunked encoding");
        let mut pass = |input: &mut BytesMut, most: u64| {
            let length = (input.len() as u64).min(most);
            body(&input[..length as usize]);
            input.advance(length as usize);
            most - length
        };
        loop {
            *self = match *self {
                Self::Length(0) => Self::Done,
                Self::Done => return Ok(()),
                _ if input.is_empty() => return Ok(()),
                Self::Length(left) => Self::Length(pass(input, left)),
                Self::UntilClose => {
                    pass(input, u64::MAX);
                    Self::UntilClose
                }
                Self::Chunk(left @ 1..) => Self::Chunk(pass(input, left)),
                expecting => {
                    let Some(end) = input.iter().position(|byte| *byte == b'\n') else {
                        return if input.len() > MAX_LINE { Err(malformed()) } else { Ok(()) };
                    };
                    let next = match (expecting, &input[..=end]) {
                        (Self::ChunkSize, line) => match httparse::parse_chunk_size(line) {
                            Ok(httparse::Status::Complete((_, 0))) if line.starts_with(b"0") => {
                                Self::Trailers
                            }
                            Ok(httparse::Status::Complete((_, size @ 1..))) => Self::Chunk(size),
                            _ => return Err(malformed()),
                        },
                        (Self::Trailers, b"\r\n") => Self::Done,
                        (Self::Trailers, _) => Self::Trailers,
                        (_, b"\r\n") => Self::ChunkSize,
                        _ => return Err(malformed()),
                    };
                    input.advance(end + 1);
                    next
                }
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> io::Result<(Vec<u8>, Framing)> {
        let (mut framing, mut input, mut body) = (Framing::ChunkSize, BytesMut::new(), Vec::new());
        for read in reads {
            input.extend_from_slice(read);
            framing.decode(&mut input, |bytes| body.extend_from_slice(bytes))?;
        }
        Ok((body, framing))
    }

    #[test]
    fn chunks_decode_the_same_however_they_are_split() {
        let wire = b"3;x=y\r\na\r\n\r\nA\r\n0123456789\r\n0\r\nx-trailer: 1\r\n\r\n";
        for size in 1..=wire.len() {
            assert_eq!(decode(wire.chunks(size)).unwrap(), (b"a\r\n0123456789".to_vec(), Framing::Done));
        }
    }

    #[test]
    fn malformed_chunks_are_errors() {
        for wire in [&b"zz\r\n"[..], b"\r\n", b"1\r\nab\r\n", b"fffffffffffffffff\r\n", &[b'1'; MAX_LINE + 1]]
        {
            assert!(decode([wire]).is_err());
        }
    }
}
