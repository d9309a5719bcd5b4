FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /install

FROM debian:bookworm-slim
# The certificates are for https health checks.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /install/bin/maglev /usr/local/bin/
RUN useradd --system --uid 999 --user-group maglev && install -d -o maglev -g maglev /run/maglev /var/lib/maglev
USER 999
ENV XDG_RUNTIME_DIR=/run STATE_DIRECTORY=/var/lib/maglev
HEALTHCHECK CMD ["maglev", "status"]
ENTRYPOINT ["maglev"]
CMD ["run", "-c", "/etc/maglev/maglev.toml"]
