# From the repository's root: docker build --file config/deploy/Dockerfile --tag sluicebox .
# This file has not been built: no Docker engine was at hand.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /installed/bin/sluicebox /usr/local/bin/
USER 65534:65534
EXPOSE 7171
ENTRYPOINT ["sluicebox"]
CMD ["run", "/etc/sluicebox/pipeline.toml"]
