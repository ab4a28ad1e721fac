# One image for the head, the workers and the job. See docs/deployment.md.
FROM python:3.14-slim

# KubeRay's health probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml LICENSE README.md deploy/constraints.txt ./
COPY defectray defectray
COPY jobs jobs
RUN pip install --no-cache-dir -c constraints.txt .

# Include the pretrained weights, so that jobs need no access to the model hub.
ENV DEFECTRAY_WEIGHTS=/app/weights RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
RUN defectray weights --out "$DEFECTRAY_WEIGHTS" && rm -rf /root/.cache

# An empty bootstrap config stops the head node from probing cloud metadata endpoints.
RUN useradd --create-home --uid 1000 ray && echo '{}' > /home/ray/ray_bootstrap_config.yaml
USER 1000
CMD ["defectray", "--help"]
