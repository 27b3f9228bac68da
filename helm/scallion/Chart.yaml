apiVersion: v2
name: scallion
description: An agent gateway with exact limits, budgets and metrics.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
