# One image for `docker run`, `ray up` and KubeRay. torch brings CUDA, so a host needs only NVIDIA's driver
# and container toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles a C launcher, `ray up` starts workers with ssh and rsync, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY leadout /src/leadout
RUN pip install --no-cache-dir "/src[cloud]" && rm -rf /src

# Without this file a Ray head probes the cloud metadata addresses. `ray up` replaces it with its own.
RUN echo "provider: {type: local}" > /root/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000
# No ENTRYPOINT, since both launchers bring commands of their own.
CMD ["leadout", "serve", "--host", "0.0.0.0"]
