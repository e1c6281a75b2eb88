# A hospital's site. The image holds only the program: mount the kit at /kit, and the study's data read-only.
#
#     podman build --tag fedstudy-site --file Containerfile .
#     podman run --detach --read-only --userns keep-id --user "$(id -u)" \
#         --volume /srv/kit:/kit --volume /srv/data:/srv/data:ro fedstudy-site
FROM python:3.11-slim

# Pictures and scans need --build-arg EXTRAS=deploy,imaging, which adds several gigabytes.
ARG EXTRAS=deploy

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python3 -m venv /opt/fedstudy && /opt/fedstudy/bin/pip install --no-cache-dir "/source[$EXTRAS]"

# The site runs as the kit's owner, who has no home here. Compiled code and decoded images are cached under /tmp.
ENV PATH=/opt/fedstudy/bin:$PATH HOME=/tmp
USER 10001
WORKDIR /kit

ENTRYPOINT ["fedstudy"]
CMD ["site", "start", "/kit"]
