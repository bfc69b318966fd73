FROM rust:1.95-slim-bookworm AS build
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/build/target \
    cargo build --release --locked --bin hopwise \
    && install --strip target/release/hopwise /hopwise

# glibc, CA certificates and nothing else: no shell, no package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /hopwise /usr/local/bin/hopwise
COPY LICENSE /usr/share/doc/hopwise/
# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 8700 8701
ENTRYPOINT ["/usr/local/bin/hopwise"]
CMD ["--help"]
