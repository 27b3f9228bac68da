FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_PROJECT_ENVIRONMENT=/opt/scallion UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
RUN uv sync --frozen --no-dev --extra all --no-install-project
COPY gateway gateway
COPY middleware middleware
RUN uv sync --frozen --no-dev --extra all --no-editable

FROM python:3.11-slim
COPY --from=build /opt/scallion /opt/scallion
RUN install -d -o 65532 -g 65532 /data
ENV PATH=/opt/scallion/bin:$PATH
USER 65532:65532
WORKDIR /data
EXPOSE 8080
ENTRYPOINT ["scallion"]
CMD ["serve", "--config", "/etc/scallion/scallion.yaml"]
